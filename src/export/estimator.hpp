#pragma once

#include <span>
#include <string>

#include "store/layout.hpp"

namespace stepscope::present {

/// fm-training-estimator's data, version 3: its header, and a row for each run. A figure that a run
/// does not have is an empty cell.
std::string estimator_csv(std::span<const store::RunFiles> runs);

}  // namespace stepscope::present
