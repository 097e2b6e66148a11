#include <unistd.h>

#include "cli/commands.hpp"
#include "cli/terminal.hpp"
#include "cli/trace_option.hpp"
#include "present/formats/formats.hpp"
#include "present/terminal/views.hpp"

namespace stepscope::cli {

int show(Words words) {
  const std::optional<Arguments> arguments = parse_arguments(
      {"show",
       "DIR...",
       "Shows where the time and memory of a live, finished or killed run went.\n"
       "DIR is a run's own directory, or a directory of runs or a Trainer's output_dir,\n"
       "which mean the newest run in them. If nodes wrote to disks of their own, give each\n"
       "one's directory, or a directory that holds copies of them.\n"
       "A run's name or id will do too: NAME for one below this directory, or DIR/NAME.",
       {{"--json", "", "print the whole summary as JSON"}, trace_option()},
       1,
       SIZE_MAX},
      words);
  if (!arguments) return 0;
  const store::RunFiles run = arguments->run();
  const analyze::Summary summary = analyze::summarize(run, {}, traced_profiles(*arguments));
  print(arguments->has("--json")
            ? present::summary_json(summary) + "\n"
            : present::summary_text(summary, present::wants_color(STDOUT_FILENO)));
  return 0;
}

}  // namespace stepscope::cli
