#include "cli/terminal.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>

#include "base/units.hpp"
#include "stepscope/types.hpp"

namespace stepscope::cli {

Output::Output(const std::optional<std::string>& path)
    : name_(path.value_or("-") == "-" ? "the output" : "'" + path.value_or("") + "'"),
      file_(path && path != "-" ? ::open(path->c_str(), O_WRONLY | O_CREAT | O_TRUNC, 0666)
                                : ::dup(STDOUT_FILENO)) {
  if (!file_) {
    const std::string cause = describe_errno(errno);
    throw Error("cannot write " + name_ + ": " + cause +
                "; name a file in a directory that exists");
  }
}

void Output::write(std::string_view text) const {
  if (!file_.write(text)) {
    const std::string cause = describe_errno(errno);
    throw Error("cannot write " + name_ + ": " + cause);
  }
}

void print(std::string_view text) { Output(std::nullopt).write(text); }

void print_error(std::string_view message) {
  std::fputs(("stepscope: " + printable(message) + "\n").c_str(), stderr);
}

}  // namespace stepscope::cli
