// Collectives: of one process, and added up over ranks and attempts.
#pragma once

#include <vector>

#include "analyze/summary.hpp"
#include "store/process_log.hpp"

namespace stepscope::analyze {

/// Adds a process's calls, each times `weight`. The list stays sorted, most bytes first.
void add_collectives(std::vector<CollectiveUse>& total, const store::ProcessLog& log,
                     double weight);

/// Fills in the two communication times, if the process knew them.
void add_communication_time(Time& time, const store::ProcessLog& log);

}  // namespace stepscope::analyze
