#include <array>
#include <exception>

#include "cli/commands.hpp"
#include "cli/terminal.hpp"
#include "present/terminal/table.hpp"
#include "stepscope/types.hpp"

namespace stepscope::cli {
namespace {

struct Command {
  std::string_view name;
  std::string_view help;
  int (*run)(Words);  ///< Null if it is written in Python.
};

constexpr std::array kCommands = {
    Command{"run", "measure any launch, with no change to its code", run},
    Command{"list", "list many runs, with what differs between them", list},
    Command{"show", "show where a run's time and memory went", show},
    Command{"top", "watch a live run, rank by rank", top},
    Command{"profile", "ask a live job what its kernels do", profile},
    Command{"report", "write one run or several as an HTML file", report},
    Command{"compare", "show how two runs differ, and gate CI on it", compare},
    Command{"export", "write a run in another tool's format", export_run},
    Command{"sync", "send a run to a tracker", nullptr},
    Command{"plan", "predict memory and speed before training", nullptr},
    Command{"demo", "fine-tune a small model and show the result", nullptr},
    Command{"completion", "print a script that completes commands in a shell", completion},
};

void print_commands() {
  present::Table commands("ll");
  for (const Command& command : kCommands) {
    commands.add({{"  " + std::string(command.name)}, {std::string(command.help)}});
  }
  print(
      "Usage: stepscope COMMAND [options]\n\n"
      "Time, tokens and memory for every step of a fine-tune.\n\nCommands:\n" +
      commands.render(/*color=*/false) +
      "\nOptions:\n  -h, --help  show this help; each command has its own\n"
      "  --version   show the version\n");
}

int dispatch(Words words) {
  if (words.empty()) throw Error("no command was given; see 'stepscope --help'");
  const std::string& first = words.front();
  if (first == "--help" || first == "-h" || first == "help") {
    print_commands();
    return 0;
  }
  if (first == "--version") {
    print("stepscope " + std::string(version()) + "\n");
    return 0;
  }
  if (first == kCompleteOption) {
    for (const Command& command : kCommands) print_completion(command.name, command.help);
    print_completion("--help", "show the commands");
    print_completion("--version", "show the version");
    return 0;
  }
  for (const Command& command : kCommands) {
    if (command.name != first) continue;
    return command.run != nullptr ? command.run(words.subspan(1))
                                  : hand_to_python(command.name, words.subspan(1));
  }
  throw Error("unknown " + std::string(first.starts_with('-') ? "option" : "command") + " '" +
              first + "'; see 'stepscope --help'");
}

}  // namespace
}  // namespace stepscope::cli

int main(int argc, char** argv) {
  try {
    return stepscope::cli::dispatch(std::vector<std::string>(argv + 1, argv + argc));
  } catch (const std::exception& error) {
    stepscope::cli::print_error(error.what());
    return stepscope::cli::kBadUsageOrRun;
  }
}
