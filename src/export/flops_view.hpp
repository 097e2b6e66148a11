#pragma once

#include <string>

#include "analyze/summary.hpp"
#include "base/json.hpp"

namespace stepscope::present {

/// Fills in its keys of the whole summary's JSON.
void add_flops(Json& json, const analyze::Summary& summary);

/// For `show`. Empty if there is nothing to say.
std::string flops_section(const analyze::Summary& summary, bool color);

}  // namespace stepscope::present
