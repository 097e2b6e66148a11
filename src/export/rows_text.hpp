// Rows as lines: of JSON for programs, and of text for people.
#pragma once

#include <span>
#include <string>

#include "analyze/rows.hpp"

namespace stepscope::present {

/// Strict JSON: a value that is not finite is the string "NaN", "Infinity" or "-Infinity".
std::string json_lines(std::span<const analyze::Row> rows);

/// Each line starts with `prefix`.
std::string text_lines(std::span<const analyze::Row> rows, std::string_view prefix);

}  // namespace stepscope::present
