#include <fcntl.h>

#include <cerrno>

#include "base/units.hpp"
#include "cli/commands.hpp"
#include "cli/terminal.hpp"
#include "cli/trace_option.hpp"
#include "present/html/report.hpp"

namespace stepscope::cli {

int report(Words words) {
  const std::optional<Arguments> arguments = parse_arguments(
      {"report",
       "DIR...",
       "Writes a run as one HTML file, which opens offline and runs no script.",
       {{"--output", "FILE", "default: report.html in the run's own directory", "-o"},
        kTraceOption},
       1,
       SIZE_MAX},
      words);
  if (!arguments) return 0;
  const store::RunFiles run = arguments->run();
  const std::string path = arguments->has("--output") ? arguments->options.at("--output")
                                                      : (run.directory() / "report.html").string();
  refuse_run_file(path);
  const std::string page = present::report_html(run, traced_profiles(*arguments));
  std::error_code ignored;  // Opening the file gives the better reason.
  std::filesystem::create_directories(std::filesystem::path(path).parent_path(), ignored);
  const File file(::open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  std::string_view rest = page;
  if (!file || !file.write(rest)) {
    const std::string cause = describe_errno(errno);
    throw Error("cannot write '" + path + "': " + cause + "; name another file with -o");
  }
  print(printable(path) + "\n");
  return 0;
}

}  // namespace stepscope::cli
