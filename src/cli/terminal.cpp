#include "cli/terminal.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>

#include "base/units.hpp"
#include "stepscope/types.hpp"
#include "store/blocks.hpp"
#include "store/layout.hpp"

namespace stepscope::cli {

void refuse_run_file(const std::filesystem::path& path) {
  std::error_code error;
  const std::filesystem::path target = std::filesystem::weakly_canonical(path, error);
  const bool is_named_so =
      target.extension() == ".steplog" ||
      (target.extension() == ".ring" && target.filename().string().starts_with("attempt"));
  const std::filesystem::path folder = target.parent_path();
  const bool is_config =
      target.extension() == ".yaml" && target.filename().string().starts_with("config-");
  const bool is_beside_logs =
      (is_config && !store::list_logs(folder).empty()) ||
      (folder.filename() == "trackers" && !store::list_logs(folder.parent_path()).empty());
  std::string start;  // A hard link has a name of its own, and is known by its first bytes.
  if (std::filesystem::is_regular_file(path, error)) File::open_to_read(path).read(0, 16, start);
  if (is_named_so || is_beside_logs || start.starts_with(store::preamble()) ||
      start.starts_with("ssring\n")) {
    throw Error("'" + path.string() +
                "' is a run's own record, which this would destroy; name another file with -o");
  }
}

Output::Output(const std::optional<std::string>& path)
    : name_(path.value_or("-") == "-" ? "the output" : "'" + path.value_or("") + "'") {
  if (path && path != "-") refuse_run_file(*path);
  file_ = File(path && path != "-" ? ::open(path->c_str(), O_WRONLY | O_CREAT | O_TRUNC, 0666)
                                   : ::dup(STDOUT_FILENO));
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
