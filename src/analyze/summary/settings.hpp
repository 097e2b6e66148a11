// A run's configuration, to be looked up by dotted path, as in "training_args.bf16".
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <string>

#include "analyze/summary/summary.hpp"
#include "base/json.hpp"

namespace stepscope::analyze {

class Settings {
 public:
  explicit Settings(const Summary& summary) : texts_(settings_of(summary)) {}

  /// Whether the run knows of it, even as null.
  [[nodiscard]] bool has(const std::string& path) const {
    return texts_.contains(path) || has_members(path);
  }
  /// Null if it is missing, or has members.
  [[nodiscard]] Json value(const std::string& path) const {
    const auto found = texts_.find(path);
    return found != texts_.end() ? parse_json(found->second, 2).value_or(Json()) : Json();
  }
  [[nodiscard]] std::optional<double> number(const std::string& path) const {
    const Json found = value(path);
    if (!found.is_number()) return std::nullopt;
    return std::clamp(found.get<double>(), -kLargest, kLargest);
  }
  /// Whether Python would take it as true.
  [[nodiscard]] bool is_on(const std::string& path) const {
    const Json found = value(path);
    if (found.is_string()) return !found.get_ref<const std::string&>().empty();
    return has_members(path) || (!found.empty() && found != false && found != 0);
  }

 private:
  static constexpr double kLargest = 1e9;  // A product of two is still a whole number.

  [[nodiscard]] bool has_members(const std::string& path) const {
    const auto next = texts_.lower_bound(path + '.');
    return next != texts_.end() && next->first.starts_with(path + '.');
  }

  std::map<std::string, std::string> texts_;
};

}  // namespace stepscope::analyze
