#pragma once

#include <filesystem>
#include <span>
#include <string>

namespace stepscope::present {

/// fm-training-estimator's data, version 3: its header, and a row for each run. A figure that a run
/// does not have is an empty cell.
std::string estimator_csv(std::span<const std::filesystem::path> runs);

}  // namespace stepscope::present
