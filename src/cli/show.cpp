#include <unistd.h>

#include "analyze/summary.hpp"
#include "cli/commands.hpp"
#include "cli/terminal.hpp"
#include "export/summary_json.hpp"
#include "export/summary_text.hpp"
#include "export/table.hpp"
#include "store/layout.hpp"

namespace stepscope::cli {

int show(Words words) {
  const std::optional<Arguments> arguments = parse_arguments(
      {"show",
       "DIR",
       "Shows where the time and memory of a live, finished or killed run went.\n"
       "DIR is a run's own directory, or a directory of runs or a Trainer's output_dir,\n"
       "which mean the newest run in them.",
       {{"--json", "", "print the whole summary as JSON"}}},
      words);
  if (!arguments) return 0;
  const analyze::Summary summary = analyze::summarize(store::find_run(arguments->operands[0]));
  print(arguments->has("--json")
            ? present::summary_json(summary) + "\n"
            : present::summary_text(summary, present::wants_color(STDOUT_FILENO)));
  return 0;
}

}  // namespace stepscope::cli
