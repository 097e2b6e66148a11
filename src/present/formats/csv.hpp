#pragma once

#include <string>
#include <vector>

#include "base/json.hpp"

namespace stepscope::present {

/// One line of RFC 4180 CSV. Null is an empty cell. Text that a spreadsheet would run as a formula
/// gets a leading apostrophe, which keeps it text.
std::string csv_line(const std::vector<Json>& cells);

}  // namespace stepscope::present
