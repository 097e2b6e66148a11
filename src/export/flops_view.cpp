#include "export/flops_view.hpp"

namespace stepscope::present {

void add_flops(store::Json&, const analyze::Summary&) {}

std::string flops_section(const analyze::Summary&, bool) { return {}; }

}  // namespace stepscope::present
