#include "analyze/clock_skew.hpp"

#include <algorithm>
#include <span>
#include <vector>

#include "analyze/statistics.hpp"

namespace stepscope::analyze {
namespace {

constexpr std::size_t kStepsCompared = 64;
/// Less than this may be a real lead, and changes no verdict.
constexpr double kLeastSkewNs = 1e9;

/// The first steps, which even a rank that died early has.
std::span<const store::Step> compared_steps(const store::ProcessLog& log) {
  return std::span(log.steps).first(std::min(log.steps.size(), kStepsCompared));
}

}  // namespace

void ClockAligner::align(store::ProcessLog& log) {
  std::vector<double> leads_ns;
  for (const store::Step& step : compared_steps(log)) {
    if (step.outcome == store::StepOutcome::unfinished) continue;
    const std::int64_t end_ns = wrapping_add(log.process.wall_ns, step.end_ns);
    if (!has_reference_) {
      step_end_wall_ns_[step.number] = end_ns;
    } else if (const auto same = step_end_wall_ns_.find(step.number);
               same != step_end_wall_ns_.end()) {
      leads_ns.push_back(static_cast<double>(end_ns) - static_cast<double>(same->second));
    }
  }
  if (!std::exchange(has_reference_, true)) host_ = log.process.host;
  if (leads_ns.empty() || log.process.host == host_) return;
  const double lead_ns = median(std::move(leads_ns));
  if (std::abs(lead_ns) < kLeastSkewNs || std::abs(lead_ns) > 4e18) return;
  log.process.wall_ns = wrapping_add(log.process.wall_ns, static_cast<std::int64_t>(-lead_ns));
}

}  // namespace stepscope::analyze
