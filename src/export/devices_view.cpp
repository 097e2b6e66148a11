#include "export/devices_view.hpp"

namespace stepscope::present {

void add_devices(store::Json&, const analyze::Summary&) {}

std::string devices_section(const analyze::Summary&, bool) { return {}; }

}  // namespace stepscope::present
