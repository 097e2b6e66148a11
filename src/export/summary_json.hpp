#pragma once

#include <string>

#include "analyze/summary.hpp"

namespace stepscope::present {

/// What `stepscope show --json` prints. Its keys are a promise: add to them, and rename none.
std::string summary_json(const analyze::Summary& summary);

}  // namespace stepscope::present
