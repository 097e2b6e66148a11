#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "analyze/findings/findings.hpp"

namespace stepscope::analyze {
namespace {

constexpr std::array kKinds = {
    out_of_memory,        hang,          loss_not_finite, straggler,
    data_bound,           padding,       slowdown,        checkpoint_heavy,
    evaluation_heavy,     lost_work,     memory_growth,   logits_dominate,
    activations_dominate, fragmentation, throttling,      communication_bound, host_bound, sync_heavy, slow_precision, slow_attention, needless_recompute, unfused};

/// A Trainer whose arguments lack `setting` is older, and knows it by another name.
struct Renamed {
  std::string_view setting;
  std::string_view now;
  std::string_view before;
};

constexpr std::array kRenamedSettings = {
    Renamed{R"("activation_checkpointing":)", "activation_checkpointing=True",
            "gradient_checkpointing=True"},
    Renamed{R"("activation_checkpointing":)", "activation_checkpointing=False",
            "gradient_checkpointing=False"},
    Renamed{R"("train_sampling_strategy":)", R"(train_sampling_strategy="group_by_length")",
            "group_by_length=True"}};

/// The keys under which to look for advice, the most specific first.
std::vector<std::string_view> frameworks_of(const Summary& summary) {
  if (const std::optional<store::FrameworkNote>& own = summary.framework) {
    if (own->trainer_class.starts_with("trl."))
      return {own->name == kTransformers ? std::string_view("trl") : own->name, kTransformers};
    if (own->name == "fms-hf-tuning") return {own->name, kTransformers};
    return {own->name};
  }
  // A run that names no framework may have had one all the same, as in release 0.1.
  std::vector<std::string_view> guesses;
  if (summary.config_json.find(R"("_component_":)") != std::string::npos)
    guesses.push_back(kTorchtune);
  if (summary.traits.or_zero(store::Trait::is_lightning) != 0) guesses.push_back(kLightning);
  if (summary.config_json.starts_with(R"({"training_args":)")) guesses.push_back(kTransformers);
  return guesses;
}

}  // namespace

std::vector<Finding> find_all(const Summary& summary) {
  std::vector<Finding> findings;
  for (const auto find : kKinds) {
    if (std::optional<Finding> finding = find(summary)) findings.push_back(std::move(*finding));
  }
  std::ranges::stable_sort(findings, std::greater(), &Finding::weight);
  return findings;
}

std::string advice_for(const Summary& summary, const Advice& advice) {
  const std::vector<std::string_view> frameworks = frameworks_of(summary);
  const auto own = std::ranges::find_if(
      frameworks, [&advice](std::string_view name) { return advice.by_framework.contains(name); });
  if (own == frameworks.end()) return std::string(advice.general);
  std::string text(advice.by_framework.at(*own));
  for (const auto& [setting, now, before] : kRenamedSettings) {
    const std::size_t place = text.find(now);
    if (place != std::string::npos && summary.config_json.find(setting) == std::string::npos) {
      text.replace(place, now.size(), before);
    }
  }
  return text;
}

Finding costing_time(const Summary& summary, std::string kind, const std::string& evidence,
                     double cost_s, const Advice& advice) {
  const double whole_s = std::max(training_s(summary), cost_s);
  return {.kind = std::move(kind),
          .message = fmt::format("{} That cost {}, {} of the training time.", evidence,
                                 format_seconds(cost_s), format_percent(cost_s, whole_s)),
          .next_step = advice_for(summary, advice),
          .cost_s = cost_s,
          .weight = whole_s > 0 ? cost_s / whole_s : 0};
}

}  // namespace stepscope::analyze
