#include "cli/arguments.hpp"

#include <algorithm>
#include <cstdlib>

#include "base/units.hpp"
#include "cli/terminal.hpp"
#include "present/terminal/table.hpp"
#include "stepscope/types.hpp"
#include "store/run_search.hpp"

namespace stepscope::cli {
namespace {

void print_help(const Usage& usage) {
  present::Table options("ll");
  for (const Option& option : usage.options) {
    std::string form = "  ";
    if (!option.short_name.empty()) form.append(option.short_name).append(", ");
    form.append(option.name).append(" ").append(option.value_name);
    options.add({{form}, {std::string(option.help)}});
  }
  options.add({{"  -h, --help"}, {"show this help"}});
  print("Usage: stepscope " + std::string(usage.command) + " [options] " +
        std::string(usage.operands) + "\n\n" + std::string(usage.description) + "\n\nOptions:\n" +
        options.render(/*color=*/false));
}

void print_completions(const Usage& usage, std::string_view after) {
  for (const Option& option : usage.options) {
    if (after.empty()) print_completion(option.name, option.help);
    if (after != option.name) continue;
    for (const std::string_view choice : option.choices) print_completion(choice, "");
  }
  if (after.empty()) print_completion("--help", "show this help");
}

/// A shell leaves the ~ in --output=~/x, and in quotes, as it is.
std::string with_home(const std::string& path) {
  const char* home = std::getenv("HOME");
  const bool has_tilde = path == "~" || path.starts_with("~/");
  return has_tilde && home != nullptr ? home + path.substr(1) : path;
}

[[noreturn]] void refuse(const Usage& usage, const std::string& cause) {
  throw Error(cause + "; see 'stepscope " + std::string(usage.command) + " --help'");
}

/// Reads the option at the front of `words`, with its value, and takes them off.
void take_option(const Usage& usage, Words& words, Arguments& arguments) {
  const std::string& word = words.front();
  words = words.subspan(1);
  const std::string name = word.substr(0, word.find('='));
  const auto option = std::ranges::find_if(usage.options, [&name](const Option& known) {
    return known.name == name || known.short_name == name;
  });
  if (option == usage.options.end()) refuse(usage, "unknown option '" + name + "'");

  std::string& value = arguments.options[option->name];
  if (name.size() < word.size()) {
    if (option->value_name.empty()) refuse(usage, name + " takes no value");
    value = word.substr(name.size() + 1);
  } else if (!option->value_name.empty()) {
    if (words.empty()) refuse(usage, name + " needs " + std::string(option->value_name));
    value = words.front();
    words = words.subspan(1);
  }
  const std::string_view kind = option->value_name;
  if (kind == "DIR" || kind == "FILE" || kind == "PATH") value = with_home(value);
  arguments.every_value.emplace(option->name, value);
}

}  // namespace

void print_completion(std::string_view word, std::string_view help) {
  print(std::string(word).append("\t").append(help).append("\n"));
}

store::RunFiles one_run(std::span<const std::filesystem::path> paths) {
  store::RunFiles run = store::gather_run(paths);
  if (run.chosen_from > 1)
    print_error(store::several_runs(paths, run.chosen_from) + "; this is the newest");
  return run;
}

std::vector<std::filesystem::path> Arguments::paths() const {
  std::vector<std::filesystem::path> all;
  std::ranges::transform(operands, std::back_inserter(all), with_home);
  return all;
}

std::string Arguments::joined(std::string_view name) const {
  std::string text;
  for (auto [entry, end] = every_value.equal_range(name); entry != end; ++entry) {
    text.append(text.empty() ? "" : ",").append(entry->second);
  }
  return text;
}

std::optional<Arguments> parse_arguments(const Usage& usage, Words words) {
  Arguments arguments;
  while (!words.empty() && words.front() != "--") {
    const std::string& word = words.front();
    if (word == "--help" || word == "-h") {
      print_help(usage);
      return std::nullopt;
    }
    if (word.starts_with(kCompleteOption)) {
      print_completions(usage, std::string_view(word).substr(kCompleteOption.size()));
      return std::nullopt;
    }
    if (word.size() > 1 && word.starts_with('-')) {
      take_option(usage, words, arguments);
    } else {
      arguments.operands.push_back(word);
      words = words.subspan(1);
    }
  }
  if (!words.empty())
    arguments.operands.insert(arguments.operands.end(), words.begin() + 1, words.end());

  if (arguments.operands.size() < usage.min_operands) {
    refuse(usage, "missing " + std::string(usage.operands));
  }
  if (arguments.operands.size() > usage.max_operands) {
    refuse(usage, "unexpected argument '" + arguments.operands[usage.max_operands] + "'");
  }
  return arguments;
}

}  // namespace stepscope::cli
