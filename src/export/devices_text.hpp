// The words for devices that `show` and the report share. devices_view.cpp defines them.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "analyze/summary.hpp"

namespace stepscope::present {

inline constexpr std::array kDeviceColumns = {"rank",  "name",   "reserved", "busy",
                                              "power", "energy", "hottest",  "throttled"};
std::vector<std::string> device_row(int rank, const analyze::DeviceUse& use);

/// Who held the memory of the device with the highest peak. Empty if that is not known.
std::string holders_phrase(const analyze::Summary& summary);

}  // namespace stepscope::present
