#include "cli/arguments.hpp"

#include <algorithm>

#include "cli/terminal.hpp"
#include "present/terminal/table.hpp"
#include "stepscope/types.hpp"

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
  arguments.every_value.emplace(option->name, value);
}

}  // namespace

store::RunFiles Arguments::run() const {
  return store::gather_run(std::vector<std::filesystem::path>(operands.begin(), operands.end()));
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
