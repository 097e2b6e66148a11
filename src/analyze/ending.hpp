// Where each rank is or was last seen, and which of them stopped the job.
#pragma once

#include <cstdint>
#include <span>

#include "analyze/summary.hpp"
#include "store/process_log.hpp"

namespace stepscope::analyze {

RankState state_of(const store::ProcessLog& log, std::int64_t now_wall_ns);

/// Sets an attempt's status, reason, `ended_in` and `hang` from all of its ranks and its steps.
void explain_ending(AttemptSummary& attempt, std::span<const RankState> ranks,
                    std::span<const JobStep> steps);

}  // namespace stepscope::analyze
