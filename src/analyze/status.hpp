#pragma once

#include <cstdint>

#include "store/process_log.hpp"

namespace stepscope::analyze {

/// The status in the end record. Without one: `running` if the process is alive on this host, or
/// cannot be seen from here and its heartbeat is fresh at `now_wall_ns`; else `killed`.
Status status_of(const store::ProcessLog& log, std::int64_t now_wall_ns);

}  // namespace stepscope::analyze
