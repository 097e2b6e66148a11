// Gives the reason for every figure that is null or incomplete.
#pragma once

#include "analyze/summary.hpp"
#include "store/process_log.hpp"

namespace stepscope::analyze {

/// The gaps that one process recorded, and what was dropped from or damaged in its file.
void add_gaps_of(Summary& summary, const store::ProcessLog& log);

/// Explains the nulls that no process gave a reason for.
void add_remaining_gaps(Summary& summary);

/// Gives the reason for a missing figure, unless it has one.
void explain(Summary& summary, const std::string& what, const std::string& why);

}  // namespace stepscope::analyze
