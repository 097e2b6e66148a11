// How far a run has come, and how long it has to go.
#pragma once

#include <cstdint>
#include <optional>

#include "analyze/summary.hpp"

namespace stepscope::analyze {

struct Progress {
  std::int64_t step = 0;  ///< The last completed.
  /// As the framework gave it, else `max_steps` or `total_steps` in the configuration.
  std::optional<std::int64_t> planned_steps{};
  /// At the recent pace, with as much evaluation and saving between steps as so far.
  std::optional<double> left_s{};
};

Progress progress_of(const Summary& summary);

}  // namespace stepscope::analyze
