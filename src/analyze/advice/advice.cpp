#include "analyze/advice/advice.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "analyze/summary/settings.hpp"

namespace stepscope::analyze {
namespace {

/// As Python's keyword arguments, and torchtune's overrides, are written.
std::string assignments(const Json& change) {
  std::vector<std::string> parts;
  for (const auto& [name, value] : change.items()) {
    const char* truth = value == true ? "True" : "False";
    parts.push_back(name + '=' + (value.is_boolean() ? truth : dump_json(value)));
  }
  return fmt::format("{}", fmt::join(parts, parts.size() == 2 ? " and " : ", "));
}

std::string expectation(const Expected& expected) {
  std::vector<std::string> parts;
  if (expected.speedup) parts.push_back(fmt::format("{:.2f} times the speed", *expected.speedup));
  if (expected.peak_bytes) parts.push_back("a peak of " + format_bytes(*expected.peak_bytes));
  return parts.empty() ? "" : fmt::format(" Expect about {}.", fmt::join(parts, " and "));
}

}  // namespace

std::string framework_of(const Summary& summary) {
  if (summary.framework) {
    const std::string& name = summary.framework->name;
    return name == "fms-hf-tuning" ? std::string(kTransformers) : name;
  }
  // A run that names no framework may have had one all the same, as in release 0.1.
  const Settings settings(summary);
  if (settings.has("checkpointer._component_") && settings.has("metric_logger._component_")) {
    return std::string(kTorchtune);
  }
  if (summary.traits.or_zero(store::Trait::is_lightning) != 0) return std::string(kLightning);
  return summary.config_json.starts_with(R"({"training_args":)") ? std::string(kTransformers) : "";
}

std::string advice_for(const Summary& summary, const Advice& advice) {
  if (const std::optional<Remedy>& remedy = advice.remedy) {
    return "Set " + assignments(remedy->change) + remedy->why + expectation(remedy->expected) +
           (remedy->learning.empty() ? "" : " This changes what the model learns: ") +
           remedy->learning;
  }
  const auto own = advice.by_framework.find(framework_of(summary));
  return own != advice.by_framework.end() ? own->second : advice.general;
}

Finding advised(const Summary& summary, const Advice& advice, Finding finding) {
  finding.next_step = advice_for(summary, advice);
  if (const std::optional<Remedy>& remedy = advice.remedy) {
    finding.change_json = dump_json(remedy->change);
    finding.expected = remedy->expected;
    finding.changes_learning = !remedy->learning.empty();
  }
  return finding;
}

}  // namespace stepscope::analyze
