#include "analyze/comparison.hpp"

#include <algorithm>
#include <cmath>
#include <map>

#include "analyze/settings.hpp"

namespace stepscope::analyze {
namespace {

std::vector<ConfigDifference> config_differences(const Summary& a, const Summary& b) {
  std::map<std::string, ConfigDifference> both;
  for (const auto& [key, value] : settings_of(a)) both[key] = {key, value, {}};
  for (const auto& [key, value] : settings_of(b)) both[key] = {key, both[key].a, value};
  std::vector<ConfigDifference> differences;
  for (auto& [key, setting] : both) {
    if (setting.a != setting.b) differences.push_back(std::move(setting));
  }
  return differences;
}

template <class Observe>
std::vector<Observation> observe(const Summary& summary, Observe of_step) {
  std::vector<Observation> series;
  for (const JobStep& step : summary.timeline) {
    if (step.is_steady) series.push_back(of_step(step));
  }
  return series;
}

template <class Observe>
Difference difference(std::string name, const Summary& a, const Summary& b, Observe of_step,
                      BatchFigure figure = BatchFigure::mean) {
  const std::optional<Contrast> found = contrast(observe(a, of_step), observe(b, of_step), figure);
  if (!found) return {std::move(name)};
  return {std::move(name), found->before, found->after, found->change};
}

Difference rate(std::string name, const Summary& a, const Summary& b, double JobStep::* count) {
  Difference result = difference(std::move(name), a, b, [count](const JobStep& step) {
    return Observation{step.*count, step.seconds()};
  });
  if (result.a == 0) result.a.reset();
  if (result.b == 0) result.b.reset();
  return result;
}

ComparedRun describe(const Summary& summary) {
  return {summary.run_id, summary.status,
          std::ranges::count(summary.timeline, true, &JobStep::is_steady)};
}

template <class Read>
Difference of_peaks(std::string_view name, const Summary& a, const Summary& b, Read read) {
  Difference result{std::string(name)};
  if (a.memory.peak) result.a = static_cast<double>(read(*a.memory.peak));
  if (b.memory.peak) result.b = static_cast<double>(read(*b.memory.peak));
  return result;
}

/// What a step's time is divided by: nothing, unless one run does more in a step.
std::pair<std::string, double JobStep::*> unit_of_work(const Summary& a, const Summary& b) {
  for (const auto& unit : {std::pair("time per token", &JobStep::real_tokens),
                           std::pair("time per sample", &JobStep::samples)}) {
    const auto work = [&unit](const JobStep& step) { return Observation{step.*unit.second}; };
    const std::optional<double> more = difference("", a, b, work).change();
    if (!more || *more == -1) continue;
    if (std::abs(*more) > 0.02) return unit;
    break;
  }
  return {"step time", nullptr};
}

Gate slowdown_gate(const Summary& a, const Summary& b, double limit) {
  const auto unit = unit_of_work(a, b);
  const auto time = [count = unit.second](const JobStep& step) {
    return Observation{step.seconds(), count != nullptr ? step.*count : 1};
  };
  const auto judge = [limit](const Difference& figure) {
    const double change = figure.change().value_or(0);
    return Gate{"max_slowdown", figure.name, limit, change,
                change <= limit || !figure.is_significant()};
  };
  const Difference overall = difference(unit.first, a, b, time);
  if (!overall.interval) {
    throw Error("--max-slowdown needs " + std::to_string(kFewestObservations) +
                " timed steps after warm-up in each run; train for more steps");
  }
  // A busy machine only ever adds time. Where that leaves the question open, the steps that it
  // disturbed least can still answer it.
  if (judge(overall).passed && overall.interval->high > limit) {
    Gate quickest = judge(
        difference(unit.first + " in the quickest steps", a, b, time, BatchFigure::lowest_tenth));
    if (!quickest.passed) return quickest;
  }
  return judge(overall);
}

Gate memory_gate(const Difference& peak, double limit) {
  const std::optional<double> change = peak.change();
  if (!change) {
    throw Error(
        "--max-memory-growth needs the peak memory of both runs; 'stepscope show' says "
        "why one is not known");
  }
  return {"max_memory_growth", "peak memory", limit, *change, *change <= limit};
}

}  // namespace

std::optional<double> Difference::change() const {
  if (!a || !b || *a <= 0) return std::nullopt;
  return (*b - *a) / *a;
}

bool Difference::is_significant() const {
  constexpr double kRounding = 1e-9;
  return interval && (interval->low > kRounding || interval->high < -kRounding);
}

bool Comparison::passed() const { return std::ranges::all_of(gates, &Gate::passed); }

Comparison compare(const Summary& a, const Summary& b, const Limits& limits) {
  Comparison result;
  result.a = describe(a);
  result.b = describe(b);
  result.config = config_differences(a, b);
  result.step_s = difference("step time", a, b,
                             [](const JobStep& step) { return Observation{step.seconds()}; });
  for (store::PhaseId phase = 0; phase < store::kStepPhaseCount; ++phase) {
    result.phases_s.push_back(
        difference(std::string(store::kPhaseNames[phase]), a, b,
                   [phase](const JobStep& step) { return Observation{step.phase_s(phase)}; }));
  }
  result.tokens_per_second = rate("tokens/s", a, b, &JobStep::real_tokens);
  result.samples_per_second = rate("samples/s", a, b, &JobStep::samples);
  result.peak_bytes = of_peaks("peak", a, b, [](const Peak& peak) { return peak.bytes; });
  for (std::size_t i = 0; i < store::kCategoryNames.size(); ++i) {
    result.at_peak_bytes.push_back(of_peaks(store::kCategoryNames[i], a, b,
                                            [i](const Peak& peak) { return peak.by_category[i]; }));
  }
  if (limits.slowdown) result.gates.push_back(slowdown_gate(a, b, *limits.slowdown));
  if (limits.memory_growth) {
    result.gates.push_back(memory_gate(result.peak_bytes, *limits.memory_growth));
  }
  return result;
}

}  // namespace stepscope::analyze
