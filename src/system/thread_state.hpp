// What /proc says of this process's threads and of the processes that it started.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace stepscope::system {

struct TaskState {
  std::string name;
  bool is_blocked = false;  ///< Asleep, or in a wait.
  std::int64_t cpu_ms = 0;
};

std::optional<TaskState> state_of_process(pid_t pid);
/// For a thread of this process. False if it cannot be read.
bool is_blocked(pid_t thread);

std::vector<pid_t> descendants_of(pid_t pid, int generations);
/// The memory that a process has written and shares with no other; 0 if it cannot be read.
std::int64_t private_bytes_of(pid_t pid);

}  // namespace stepscope::system
