#pragma once

#include <sys/types.h>

namespace stepscope::system {

/// Whether a thread or a process is asleep or in a wait. False if that cannot be read.
bool is_blocked(pid_t id);

}  // namespace stepscope::system
