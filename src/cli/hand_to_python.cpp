#include <unistd.h>

#include <filesystem>

#include "cli/commands.hpp"
#include "stepscope/types.hpp"

namespace stepscope::cli {

int hand_to_python(std::string_view command, Words words) {
  std::string script = "stepscope-python";
  std::vector<std::string> arguments = {script, std::string(command)};
  arguments.insert(arguments.end(), words.begin(), words.end());
  std::vector<char*> argv;
  argv.reserve(arguments.size() + 1);
  for (std::string& argument : arguments) argv.push_back(argument.data());
  argv.push_back(nullptr);

  // The script beside this program comes first: its environment need not be activated.
  std::error_code error;
  const std::filesystem::path self = std::filesystem::read_symlink("/proc/self/exe", error);
  if (!error) ::execv((self.parent_path() / script).c_str(), argv.data());
  ::execvp(script.c_str(), argv.data());
  throw Error("'" + std::string(command) + "' needs stepscope's Python package, and " + script +
              " is not on the PATH; install the package with pip");
}

}  // namespace stepscope::cli
