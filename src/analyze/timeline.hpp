// The run step by step, merged over its ranks, and which of those steps are steady.
#pragma once

#include <algorithm>
#include <vector>

#include "analyze/summary.hpp"
#include "store/process_log.hpp"

namespace stepscope::analyze {

/// The steps at the start of an attempt that caches, compilers and allocators may still slow down.
inline std::size_t warm_up_of(std::size_t steps) {
  return std::min(std::clamp<std::size_t>(steps / 10, 3, 50), steps / 2);
}

inline bool is_complete(const store::Step& step) {
  return step.outcome != store::StepOutcome::unfinished;
}

/// Calls `visit(step, is_steady)` for each completed step.
template <class Visit>
void for_each_step(const store::ProcessLog& log, Visit visit) {
  const std::size_t warm_up =
      warm_up_of(static_cast<std::size_t>(std::ranges::count_if(log.steps, is_complete)));
  std::size_t index = 0;
  for (const store::Step& step : log.steps) {
    if (!is_complete(step)) continue;
    visit(step, index++ >= warm_up && !log.scanned_modules.contains(step.number));
  }
}

/// Adds one rank's completed steps to those of its attempt.
void merge_steps(std::vector<JobStep>& steps, const store::ProcessLog& log);

StepCounts count_steps(const std::vector<JobStep>& steps);

/// Adds one attempt's steady steps to a rank's.
void add_steady_steps(SteadySteps& total, const store::ProcessLog& log);

/// Whether the memory that is left after each steady step keeps rising.
std::optional<MemoryGrowth> memory_growth_of(const store::ProcessLog& log);

}  // namespace stepscope::analyze
