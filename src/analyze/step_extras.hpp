// A step's compute, device and communication figures, under the names that trackers and the tables
// of steps both use.
#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "store/process_log.hpp"

namespace stepscope::analyze {

inline constexpr auto kStepExtraNames = std::to_array<std::string_view>(
    {"flops/per_second_per_device", "flops/mfu", "device/data_s", "device/forward_s",
     "device/backward_s", "device/optimizer_s", "device/other_s", "device/idle_s",
     "communication/bytes", "communication/in_flight_s", "communication/exposed_s"});

using StepExtras = std::array<std::optional<double>, kStepExtraNames.size()>;

/// `communication` is null for a step without collectives.
StepExtras extras_of(const store::StepFigures& figures,
                     const store::StepCommunication* communication, const store::ProcessLog& log);

}  // namespace stepscope::analyze
