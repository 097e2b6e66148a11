// What `stepscope compare` prints.
#pragma once

#include <string>

#include "analyze/comparison.hpp"

namespace stepscope::present {

std::string comparison_text(const analyze::Comparison& comparison, bool color);

/// Its keys are a promise: add to them, and rename none.
std::string comparison_json(const analyze::Comparison& comparison);

}  // namespace stepscope::present
