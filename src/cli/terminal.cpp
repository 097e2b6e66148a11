#include "cli/terminal.hpp"

#include <cerrno>
#include <cstdio>

#include "export/units.hpp"
#include "stepscope/types.hpp"
#include "store/file.hpp"

namespace stepscope::cli {

void print(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    throw Error("cannot write the output: " + store::describe_errno(errno));
  }
}

void print_error(std::string_view message) {
  std::fputs(("stepscope: " + present::printable(message) + "\n").c_str(), stderr);
}

}  // namespace stepscope::cli
