#pragma once

#include <cstdint>
#include <string>

namespace stepscope {

/// "backward of step 12", "evaluation, at step 12".
std::string format_place(std::int64_t step, const std::string& phase);

}  // namespace stepscope
