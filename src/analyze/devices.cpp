#include "analyze/devices.hpp"

namespace stepscope::analyze {

void DevicesTally::add(const store::ProcessLog&) {}

void DevicesTally::finish(Summary&) {}

}  // namespace stepscope::analyze
