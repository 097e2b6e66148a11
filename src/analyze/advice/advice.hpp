// What a finding tells the user to do: words for any run, and where the run's trainer has a setting
// for it, the change to make. docs/findings.md lists those changes.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "analyze/summary/summary.hpp"
#include "base/json.hpp"

namespace stepscope::analyze {

/// The frameworks that advice is written for, by the names that their adapters record.
inline constexpr std::string_view kTransformers = "transformers";
inline constexpr std::string_view kTorchtune = "torchtune";
inline constexpr std::string_view kLightning = "lightning";

/// The framework whose settings the run has; kTransformers for every kind of Trainer.
std::string framework_of(const Summary& summary);

/// New values for settings that this run's trainer has, and obeys.
// NOLINTNEXTLINE(bugprone-exception-escape): Json's destructor.
struct Remedy {
  Json change;
  std::string why;         ///< Goes on from "Set a=1", to the end of a sentence or several.
  std::string learning{};  ///< A sentence, if it changes what the model learns.
  Expected expected{};
};

struct Advice {
  std::string general;
  /// In a framework's terms, for when there is no remedy. So it names no setting that one would.
  std::map<std::string_view, std::string> by_framework{};
  std::optional<Remedy> remedy{};
};

/// Its next step in words.
std::string advice_for(const Summary& summary, const Advice& advice);

/// The finding with its next step, its change and what to expect of that.
Finding advised(const Summary& summary, const Advice& advice, Finding finding);

}  // namespace stepscope::analyze
