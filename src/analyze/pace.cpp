#include "analyze/pace.hpp"

#include <algorithm>

#include "analyze/findings.hpp"

namespace stepscope::analyze {

std::vector<Pace> paces_of(const Summary& summary) {
  std::vector<Pace> paces;
  for (const RankSummary& rank : summary.ranks) {
    if (rank.steady.count < kFewestSteadySteps) continue;
    Pace& pace = paces.emplace_back(Pace{&rank, rank.steady.total_s});
    for (double& seconds : pace.phase_s) seconds /= static_cast<double>(rank.steady.count);
  }
  return paces;
}

std::vector<Pace> device_paces_of(const Summary& summary) {
  std::vector<Pace> paces;
  for (const RankSummary& rank : summary.ranks) {
    const DeviceUse* use = summary.devices.of_rank(rank.rank);
    if (use == nullptr || use->pace.steps < kFewestSteadySteps) return {};
    Pace& pace = paces.emplace_back(Pace{&rank, use->pace.time.phases_s});
    for (double& seconds : pace.phase_s) seconds /= static_cast<double>(use->pace.steps);
  }
  return paces;
}

Pace own_work(Pace pace) {
  const SteadySteps& steady = pace.rank->steady;
  for (store::PhaseId phase = 0; steady.exposed_s && phase < store::kStepPhaseCount; ++phase) {
    const double waited_s = (*steady.exposed_s)[phase] / static_cast<double>(steady.count);
    pace.phase_s[phase] = std::max(pace.phase_s[phase] - waited_s, 0.0);
  }
  return pace;
}

Pace typical_pace(const std::vector<Pace>& paces) {
  Pace typical{nullptr, {}};
  for (store::PhaseId phase = 0; phase < store::kStepPhaseCount; ++phase) {
    std::vector<double> seconds;
    seconds.reserve(paces.size());
    for (const Pace& pace : paces) seconds.push_back(pace.phase_s[phase]);
    std::ranges::sort(seconds);
    typical.phase_s[phase] = seconds[(seconds.size() - 1) / 2];
  }
  return typical;
}

}  // namespace stepscope::analyze
