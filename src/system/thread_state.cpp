#include "system/thread_state.hpp"

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <sstream>

namespace stepscope::system {
namespace {

std::string folder_of(pid_t pid) { return "/proc/" + std::to_string(pid); }

// proc_pid_stat(5) has the fields.
std::optional<TaskState> state_in(const std::string& folder) {
  std::string line;
  std::getline(std::ifstream(folder + "/stat"), line);
  const std::size_t open = line.find('(');
  const std::size_t close = line.rfind(')');
  if (close == std::string::npos || open > close) return std::nullopt;
  std::istringstream fields(line.substr(close + 1));
  char state = 0;
  fields >> state;
  std::string skipped;
  for (int field = 4; field < 14; ++field) fields >> skipped;
  std::int64_t user_ticks = 0;
  std::int64_t system_ticks = 0;
  fields >> user_ticks >> system_ticks;
  return TaskState{line.substr(open + 1, close - open - 1), state == 'S' || state == 'D',
                   (user_ticks + system_ticks) * 1000 / ::sysconf(_SC_CLK_TCK)};
}

}  // namespace

std::optional<TaskState> state_of_process(pid_t pid) { return state_in(folder_of(pid)); }

bool is_blocked(pid_t thread) {
  return state_in("/proc/self/task/" + std::to_string(thread)).value_or(TaskState{}).is_blocked;
}

std::vector<pid_t> descendants_of(pid_t pid, int generations) {
  std::vector<pid_t> all = {pid};
  for (std::size_t parent = 0; generations-- > 0;) {
    for (const std::size_t end = all.size(); parent < end; ++parent) {
      std::error_code gone;
      for (std::filesystem::directory_iterator task(folder_of(all[parent]) + "/task", gone), last;
           task != last; task.increment(gone)) {
        std::ifstream children(task->path() / "children");
        for (pid_t child = 0; children >> child;) all.push_back(child);
      }
    }
  }
  all.erase(all.begin());
  return all;
}

std::int64_t private_bytes_of(pid_t pid) {
  std::ifstream file(folder_of(pid) + "/smaps_rollup");
  std::int64_t kibibytes = 0;
  for (std::string word; file >> word;) {
    if (word == "Private_Dirty:") file >> kibibytes;
  }
  return kibibytes * 1024;
}

}  // namespace stepscope::system
