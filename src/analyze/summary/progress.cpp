// How far a run has come, and how long it has to go.
#include <algorithm>
#include <charconv>

#include "analyze/summary/summary.hpp"

namespace stepscope::analyze {
namespace {

std::optional<std::int64_t> planned_steps(const Summary& summary) {
  if (const std::int64_t steps = summary.traits.or_zero(store::Trait::planned_steps); steps > 0) {
    return steps;
  }
  const auto settings = settings_of(summary);
  for (const char* key : {"training_args.max_steps", "max_steps", "total_steps"}) {
    const auto found = settings.find(key);
    if (found == settings.end()) continue;
    const std::string& text = found->second;
    std::int64_t steps = 0;
    std::from_chars(text.data(), text.data() + text.size(), steps);
    if (steps > 0) return steps;
  }
  return std::nullopt;
}

}  // namespace

Progress progress_of(const Summary& summary) {
  const RankState& first = summary.ranks.front().state;
  Progress progress{summary.attempts.back().last_step.value_or(first.last_step),
                    planned_steps(summary)};
  if (summary.status != Status::running || summary.attempts.back().hang ||
      !progress.planned_steps || !first.recent_step_s) {
    return progress;
  }
  const double between_s = (training_s(summary) - summary.throughput.time.in_steps_s()) /
                           std::max(static_cast<double>(summary.steps.count), 1.0);
  const double steps =
      static_cast<double>(*progress.planned_steps) - static_cast<double>(progress.step);
  if (steps >= 0) progress.left_s = steps * (*first.recent_step_s + between_s);
  return progress;
}

}  // namespace stepscope::analyze
