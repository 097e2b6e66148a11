#pragma once

#include <cstdint>
#include <map>

#include "store/process_log.hpp"

namespace stepscope::analyze {

/// The memory of each step for which it is known, with the parts of a long window joined.
std::map<std::int64_t, store::Memory> memory_by_step(const store::ProcessLog& log);

}  // namespace stepscope::analyze
