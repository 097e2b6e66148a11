// Parses one subcommand's arguments, and prints its help from the same description.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "store/layout.hpp"

namespace stepscope::cli {

using Words = std::span<const std::string>;

/// What the scripts of `stepscope completion` ask with. Alone, it prints what may come next, and
/// with an option's name after it, that option's values. The Python commands answer it too.
inline constexpr std::string_view kCompleteOption = "--complete=";
void print_completion(std::string_view word, std::string_view help);

struct Option {
  std::string_view name;        ///< With its dashes.
  std::string_view value_name;  ///< Empty for a flag.
  std::string_view help;
  std::string_view short_name{};
  std::vector<std::string_view> choices{};
};

struct Usage {
  std::string_view command;
  std::string_view operands;  ///< As shown in the help, such as "DIR".
  std::string_view description;
  std::vector<Option> options;
  std::size_t min_operands = 1;
  std::size_t max_operands = 1;
};

/// The run that `paths` mean. If they hold several, it says on stderr that this is the newest.
store::RunFiles one_run(std::span<const std::filesystem::path> paths);

struct Arguments {
  std::vector<std::string> operands;
  std::map<std::string_view, std::string> options;  ///< The last value of each.
  std::multimap<std::string_view, std::string> every_value;

  [[nodiscard]] bool has(std::string_view name) const { return options.contains(name); }
  [[nodiscard]] std::optional<std::string> value(std::string_view name) const {
    return has(name) ? std::optional(options.at(name)) : std::nullopt;
  }
  /// The operands, with a leading ~ as the home directory.
  [[nodiscard]] std::vector<std::filesystem::path> paths() const;
  /// The operands, as the directories of one run.
  [[nodiscard]] store::RunFiles run() const { return one_run(paths()); }
  /// The values of an option that may be repeated, with commas between them.
  [[nodiscard]] std::string joined(std::string_view name) const;
};

/// Nothing if help was asked for, and has been printed. Throws Error for bad usage.
std::optional<Arguments> parse_arguments(const Usage& usage, Words words);

}  // namespace stepscope::cli
