// What a run's trainer was set to, and what it can be asked for.
#pragma once

#include <cmath>
#include <optional>
#include <string>

#include "analyze/advice/advice.hpp"
#include "analyze/summary/settings.hpp"

namespace stepscope::analyze {

class Trainer {
 public:
  explicit Trainer(const Summary& summary)
      : note_(summary.framework.value_or(store::FrameworkNote{})),
        framework_(framework_of(summary)),
        settings_(summary) {}

  [[nodiscard]] bool is(std::string_view framework) const { return framework_ == framework; }
  /// Whether its class is from a library, as "trl".
  [[nodiscard]] bool is_from(const std::string& library) const {
    return note_.trainer_class.starts_with(library + '.');
  }

  // These take a setting by the name under which a user gives it. The Trainer records each of its
  // arguments, so one that is missing is one that its class or version lacks. A torchtune recipe
  // records only what its configuration has.
  [[nodiscard]] bool has(const std::string& name) const { return settings_.has(path_of(name)); }
  [[nodiscard]] bool is_on(const std::string& name) const { return settings_.is_on(path_of(name)); }
  [[nodiscard]] bool is_off(const std::string& name) const { return has(name) && !is_on(name); }
  [[nodiscard]] Json value(const std::string& name) const { return settings_.value(path_of(name)); }
  /// 0 unless it is a whole number.
  [[nodiscard]] std::int64_t count(const std::string& name) const {
    const double number = settings_.number(path_of(name)).value_or(0);
    return number == std::floor(number) ? std::llround(number) : 0;
  }

  /// What its adapter saw of the live trainer. Nothing if it could not tell.
  [[nodiscard]] std::optional<std::int64_t> fact(const std::string& name) const {
    const auto found = note_.facts.find(name);
    if (found == note_.facts.end()) return std::nullopt;
    return std::clamp<std::int64_t>(found->second, 0, 1'000'000'000);
  }

 private:
  /// A plain loop's configuration may hold any name, and none is known to mean anything.
  [[nodiscard]] std::string path_of(const std::string& name) const {
    if (is(kTorchtune)) return name;
    return is(kTransformers) ? "training_args." + name : std::string(1, '\0');
  }

  store::FrameworkNote note_;
  std::string framework_;
  Settings settings_;
};

}  // namespace stepscope::analyze
