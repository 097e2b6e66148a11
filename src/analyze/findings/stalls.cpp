// Rare steps that take far longer than their neighbours: which, where, and in what code.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <span>

#include "analyze/findings/findings.hpp"
#include "analyze/findings/pace.hpp"

namespace stepscope::analyze {
namespace {

/// Where the stalls' time lies, on the rank that the others waited for.
struct Culprit {
  const RankSummary* rank = nullptr;
  std::string_view phase;
  double excess_s = 0;
};

Culprit culprit_of(const Summary& summary) {
  const std::vector<std::string_view> phases = phases_of(summary);
  Culprit worst;
  for (const RankSummary& rank : summary.ranks) {
    if (rank.stalled.steps == 0 || rank.usual.steps == 0) continue;
    const auto own_s = [&](const StepRow& steps, std::size_t id) {
      const auto built_in =
          static_cast<store::PhaseId>(std::min<std::size_t>(id, store::id_of(Phase::other)));
      return steps.phase_s(phases[id]) -
             steps.mean_s(steps.communication.or_zero(store::exposed_field(built_in)));
    };
    for (std::size_t id = 0; id < phases.size(); ++id) {
      const double excess_s = (own_s(rank.stalled, id) - own_s(rank.usual, id)) *
                              static_cast<double>(rank.stalled.steps);
      if (excess_s > worst.excess_s) worst = {&rank, phases[id], excess_s};
    }
  }
  return worst;
}

/// The distance between most neighbours, if there is one.
std::optional<std::int64_t> period_of(const std::vector<std::int64_t>& steps) {
  std::map<std::int64_t, std::size_t> gaps;
  for (std::size_t i = 1; i < steps.size(); ++i) ++gaps[wrapping_subtract(steps[i], steps[i - 1])];
  for (const auto& [gap, times] : gaps) {
    if (gap > 1 && times >= 2 && 2 * times >= steps.size()) return gap;
  }
  return std::nullopt;
}

std::string steps_phrase(const Stalls& stalls) {
  constexpr std::size_t kListed = 4;
  const std::span listed = std::span(stalls.steps).first(std::min(stalls.steps.size(), kListed));
  if (stalls.count == 1) return fmt::format("Step {} stalled", listed.front());
  std::string text = fmt::format("Steps {}", fmt::join(listed, ", "));
  if (stalls.count > std::ssize(listed)) {
    text += fmt::format(" and {} more", format_count(stalls.count - std::ssize(listed)));
  }
  text += " stalled";
  if (const auto period = period_of(stalls.steps))
    text += fmt::format(", every {} steps,", *period);
  return text;
}

/// The garbage collector's part of the stalls.
double collecting_s(const Summary& summary) {
  double most_s = 0;
  for (const RankSummary& rank : summary.ranks) {
    most_s = std::max(most_s, to_seconds(rank.stalled.figures.or_zero(store::StepField::gc_ns)));
  }
  return most_s;
}

}  // namespace

std::optional<Finding> stalls(const Summary& summary) {
  const Stalls& found = summary.stalls;
  const double cost_s = found.excess_s - (gc_heavy(summary) ? collecting_s(summary) : 0);
  if (found.count == 0 || summary.steady.steps < 2 * kFewestSteadySteps ||
      cost_s < std::max(0.5, 0.1 * training_s(summary))) {
    return std::nullopt;
  }
  std::string evidence =
      fmt::format("{} for {}{}", steps_phrase(found),
                  format_seconds(found.excess_s / static_cast<double>(found.count)),
                  found.count > 1 ? " each on average" : "");
  const Culprit culprit = culprit_of(summary);
  const bool is_located = culprit.excess_s >= 0.5 * found.excess_s;
  const Hotspot* code = nullptr;
  if (is_located) {
    evidence += fmt::format(", in {}", culprit.phase);
    if (summary.world_size > 1) evidence += fmt::format(" on rank {}", culprit.rank->rank);
    for (const Hotspot& spot : culprit.rank->hotspots) {
      const double least_s = code != nullptr ? code->stalled_s : 0.4 * culprit.excess_s;
      if (spot.phase == culprit.phase && spot.stalled_s > least_s) code = &spot;
    }
  }
  evidence += code != nullptr ? ", at " + code->site->phrase() + "." : ".";
  Advice advice{"See what else used the host, its disk or its network at those steps."};
  if (is_located && culprit.phase == "data") {
    advice = {
        "See what the loader does at those steps, such as opening a shard or starting an epoch. "
        "More workers, a larger prefetch_factor and persistent_workers=True hide such waits."};
  } else if (code != nullptr) {
    advice = {"Make that line faster or rarer, or move it to another thread or process."};
  }
  Finding finding = costing_time(summary, "stalls", evidence, cost_s, advice,
                                 culprit.excess_s >= 0.9 * found.excess_s ? culprit.phase : "");
  if (is_located) finding.rank = rank_to_name(summary, culprit.rank->rank);
  return finding;
}

}  // namespace stepscope::analyze
