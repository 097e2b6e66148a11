#include "system/thread_state.hpp"

#include <fstream>
#include <string>

namespace stepscope::system {

bool is_blocked(pid_t id) {
  const std::string number = std::to_string(id);
  std::string line;
  std::getline(std::ifstream("/proc/" + number + "/task/" + number + "/stat"), line);
  const std::size_t name_end = line.rfind(") ");  // The state follows the name.
  return name_end != std::string::npos && (line[name_end + 2] == 'S' || line[name_end + 2] == 'D');
}

}  // namespace stepscope::system
