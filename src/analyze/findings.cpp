#include "analyze/findings.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "base/units.hpp"

namespace stepscope::analyze {
namespace {

constexpr std::array kKinds = {
    out_of_memory,        hang,          loss_not_finite, straggler,
    data_bound,           padding,       slowdown,        checkpoint_heavy,
    evaluation_heavy,     lost_work,     memory_growth,   logits_dominate,
    activations_dominate, fragmentation, throttling,      communication_bound};

/// A Trainer whose arguments lack `setting` is older, and knows it by another name.
struct Renamed {
  std::string_view setting;
  std::string_view now;
  std::string_view before;
};

constexpr std::array kRenamedSettings = {
    Renamed{R"("activation_checkpointing":)", "activation_checkpointing=True",
            "gradient_checkpointing=True"},
    Renamed{R"("train_sampling_strategy":)", R"(train_sampling_strategy="group_by_length")",
            "group_by_length=True"}};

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
  const std::string& config = summary.config_json;
  if (!advice.torchtune.empty() && config.find(R"("_component_":)") != std::string::npos) {
    return std::string(advice.torchtune);
  }
  if (!advice.lightning.empty() && summary.traits.or_zero(store::Trait::is_lightning) != 0) {
    return std::string(advice.lightning);
  }
  if (!advice.own_loop.empty() && !config.starts_with(R"({"training_args":)")) {
    return std::string(advice.own_loop);
  }
  std::string text(advice.trainer);
  for (const auto& [setting, now, before] : kRenamedSettings) {
    const std::size_t place = text.find(now);
    if (place != std::string::npos && summary.config_json.find(setting) == std::string::npos) {
      text.replace(place, now.size(), before);
    }
  }
  return text;
}

double training_s(const Summary& summary) {
  const Time& time = summary.throughput.time;
  return time.wall_s - time.of("startup") - time.of("shutdown");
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
