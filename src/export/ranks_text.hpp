// The sections of `show` about a job with several ranks.
#pragma once

#include <optional>
#include <string>

#include "analyze/summary.hpp"

namespace stepscope::present {

std::string collectives_section(const analyze::Summary& summary, bool color);
std::string ranks_section(const analyze::Summary& summary, bool color);

/// "ranks 2-3, 7 are missing", or nothing.
std::string missing_ranks_line(const analyze::Summary& summary);

template <class Value, class Format>
std::string or_dash(const std::optional<Value>& value, Format format) {
  return value ? format(*value) : "-";
}

}  // namespace stepscope::present
