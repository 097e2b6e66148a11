// The sections of `show` about a job with several ranks, and the words that the report shares.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "analyze/summary.hpp"

namespace stepscope::present {

std::string collectives_section(const analyze::Summary& summary, bool color);
std::string ranks_section(const analyze::Summary& summary, bool color);

/// Operation, dtype, calls a step and size a step.
std::vector<std::vector<std::string>> collective_rows(const analyze::Summary& summary);
/// How long collectives take in a step. Empty if they were not timed.
std::string communication_phrase(const analyze::Summary& summary);

/// "ranks 2-3, 7 are missing", or nothing.
std::string missing_ranks_line(const analyze::Summary& summary);

}  // namespace stepscope::present
