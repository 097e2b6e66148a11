#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "analyze/findings.hpp"
#include "analyze/pace.hpp"
#include "export/units.hpp"

namespace stepscope::analyze {
namespace {

using present::format_seconds;
using store::id_of;

Finding straggling(const Summary& summary, const Pace& slow, const std::vector<Pace>& rest,
                   Phase phase) {
  const Pace others = typical_pace(rest);
  const store::PhaseId id = id_of(phase);
  std::string evidence =
      fmt::format("Rank {} on {} spends {} a step in {}, and the other ranks {}.", slow.rank->rank,
                  slow.rank->host, format_seconds(slow.phase_s[id]), store::kPhaseNames[id],
                  format_seconds(others.phase_s[id]));
  const double excess_s = slow.phase_s[id] - others.phase_s[id];
  std::vector<std::string_view> waits;
  for (store::PhaseId other = 0; other < store::kStepPhaseCount; ++other) {
    const auto waits_here = [&](const Pace& pace) {
      return pace.phase_s[other] - slow.phase_s[other] > excess_s / 3;
    };
    if (std::ranges::any_of(rest, waits_here)) waits.push_back(store::kPhaseNames[other]);
  }
  if (!waits.empty())
    evidence += fmt::format(" They are waiting for it in {}.", fmt::join(waits, " and "));
  Advice advice{"Look for work that only this rank does in every step, such as logging."};
  if (phase == Phase::data) {
    advice = {"Check that host's storage and free cores, and whether its shard is slower to read."};
  } else if (phase != Phase::other) {
    advice = {
        "If its batches are longer, group examples by length. If not, check that device's "
        "clocks and what else runs on it."};
  }
  Finding finding = costing_time(summary, "straggler", evidence,
                                 excess_s * static_cast<double>(summary.steps.count), advice);
  finding.rank = slow.rank->rank;
  return finding;
}

}  // namespace

std::optional<Finding> straggler(const Summary& summary) {
  const std::vector<Pace> paces = paces_of(summary);
  if (paces.size() < 2) return std::nullopt;
  // Waiting for a slow rank looks like time in forward or backward, so those are suspected last.
  for (const Phase phase :
       {Phase::data, Phase::optimizer, Phase::other, Phase::forward, Phase::backward}) {
    const store::PhaseId id = id_of(phase);
    std::vector<Pace> rest = paces;
    const auto slowest =
        std::ranges::max_element(rest, {}, [id](const Pace& pace) { return pace.phase_s[id]; });
    const Pace slow = *slowest;
    rest.erase(slowest);
    const Pace others = typical_pace(rest);
    double excess_s = slow.phase_s[id] - others.phase_s[id];
    if (phase == Phase::backward) excess_s = std::min(excess_s, slow.step_s() - others.step_s());
    if (excess_s >= std::max({kLeastPerStepS, 0.15 * slow.step_s(), others.phase_s[id] / 3})) {
      return straggling(summary, slow, rest, phase);
    }
  }
  return std::nullopt;
}

std::optional<Finding> communication_bound(const Summary&) { return std::nullopt; }

}  // namespace stepscope::analyze
