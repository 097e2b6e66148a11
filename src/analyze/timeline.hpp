// The run step by step, merged over its ranks, and which of those steps are steady.
#pragma once

#include <vector>

#include "analyze/summary.hpp"
#include "store/process_log.hpp"

namespace stepscope::analyze {

/// Adds one rank's completed steps to those of its attempt.
void merge_steps(std::vector<JobStep>& steps, const store::ProcessLog& log);

StepCounts count_steps(const std::vector<JobStep>& steps);

/// Adds one attempt's steady steps to a rank's.
void add_steady_steps(SteadySteps& total, const store::ProcessLog& log);

/// Whether the memory that is left after each steady step keeps rising.
std::optional<MemoryGrowth> memory_growth_of(const store::ProcessLog& log);

}  // namespace stepscope::analyze
