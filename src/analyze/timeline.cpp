#include "analyze/timeline.hpp"

#include <algorithm>
#include <numeric>
#include <span>

#include "analyze/statistics.hpp"
#include "analyze/step_memory.hpp"
#include "analyze/throughput.hpp"

namespace stepscope::analyze {
namespace {

using store::MemoryWindow;
using store::SampleField;
using store::StepField;

constexpr double kMebibyte = 1 << 20;

void add_phases(StepPhases& seconds, const store::Step& step) {
  for (store::PhaseId phase = 0; phase < store::kStepPhaseCount; ++phase) {
    seconds[phase] += to_seconds(step.figures.or_zero(store::time_field(phase)));
  }
}

/// Gives each step's memory to a caller that asks for steps in rising order.
class MemoryOfSteps {
 public:
  explicit MemoryOfSteps(const store::ProcessLog& log) {
    if (log.has_memory()) rest_ = log.memory;
  }

  const store::Memory* of(std::int64_t step) {
    while (!rest_.empty() && rest_.front().step <= step) {
      const store::Memory* memory = joiner_.add(rest_.front());
      rest_ = rest_.subspan(1);
      if (memory != nullptr && memory->step == step) return memory;
    }
    return nullptr;
  }

 private:
  std::span<const store::Memory> rest_;
  StepMemory joiner_;
};

void add_exposed(JobStep& merged, const store::ProcessLog& log, std::int64_t step) {
  const store::StepCommunication* communication = log.collectives.of_step(step);
  const auto ns = communication != nullptr ? exposed_ns(communication->times) : std::nullopt;
  if (!ns) return;
  const double seconds = to_seconds(*ns);
  merged.exposed_s += seconds;
  if (merged.timed_ranks++ == 0 || seconds < merged.least_exposed_s) {
    merged.least_exposed_s = seconds;
    merged.awaited_rank = log.process.rank;
  }
}

struct Level {
  double position = 0;
  double value = 0;
};

/// The lowest points of the first and the last fifth, if the floor rose from each fifth to the
/// next. Floors pass over what a larger batch leaves behind, and a single jump is no rise.
std::optional<std::pair<Level, Level>> steady_rise(const std::vector<Level>& levels) {
  constexpr std::size_t kParts = 5;
  if (levels.size() < 2 * kParts) return std::nullopt;
  std::vector<Level> floors;
  for (std::size_t part = 0; part < kParts; ++part) {
    const std::size_t begin = part * levels.size() / kParts;
    const std::size_t end = (part + 1) * levels.size() / kParts;
    floors.push_back(
        std::ranges::min(std::span(levels).subspan(begin, end - begin), {}, &Level::value));
  }
  const double rise = floors.back().value - floors.front().value;
  // A leak may begin late, so the first parts may be flat.
  for (std::size_t part = 1; part < kParts; ++part) {
    const double least = part < 2 ? -rise / 20 : rise / 20;
    if (floors[part].value - floors[part - 1].value <= least) return std::nullopt;
  }
  if (floors.back().position <= floors.front().position) return std::nullopt;
  return std::pair(floors.front(), floors.back());
}

std::optional<MemoryGrowth> tensor_growth(const store::ProcessLog& log) {
  if (!log.has_memory()) return std::nullopt;
  std::vector<const store::Memory*> windows;
  windows.reserve(log.memory.size());
  for (const store::Memory& window : log.memory) {
    if (window.window == MemoryWindow::step) windows.push_back(&window);
  }
  std::vector<Level> levels;
  levels.reserve(windows.size());
  for (std::size_t i = warm_up_of(windows.size()); i < windows.size(); ++i) {
    levels.push_back(
        {static_cast<double>(i), static_cast<double>(store::total(windows[i]->at_end))});
  }
  const auto rise = steady_rise(levels);
  if (!rise) return std::nullopt;
  const auto [from, to] = *rise;
  const double bytes = to.value - from.value;
  if (bytes < std::max(kMebibyte, from.value / 20)) return std::nullopt;

  const store::Memory& first = *windows[static_cast<std::size_t>(from.position)];
  const store::Memory& last = *windows[static_cast<std::size_t>(to.position)];
  const auto grown = [&](std::size_t i) {
    return static_cast<double>(last.at_end[i]) - static_cast<double>(first.at_end[i]);
  };
  std::size_t most = 0;
  for (std::size_t i = 1; i < store::kCategoryNames.size(); ++i) {
    if (grown(i) > grown(most)) most = i;
  }
  return MemoryGrowth{static_cast<Category>(most), first.step, windows.back()->step,
                      bytes / (to.position - from.position)};
}

/// The C allocator keeps freed memory for a while, so this needs far more evidence.
std::optional<MemoryGrowth> process_growth(const store::ProcessLog& log) {
  constexpr std::size_t kFewestSamples = 60;
  if (log.samples.size() < kFewestSamples || log.steps.size() < 20) return std::nullopt;
  const store::Step& first = log.steps[warm_up_of(log.steps.size())];
  const store::Step& last = log.steps.back();
  std::vector<Level> levels;
  for (const store::Sample& sample : log.samples) {
    const auto rss = sample.figures.get(SampleField::rss_bytes);
    if (rss && sample.time_ns >= first.begin_ns && sample.time_ns <= last.begin_ns) {
      levels.push_back({to_seconds(sample.time_ns), static_cast<double>(*rss)});
    }
  }
  const auto rise = levels.size() >= kFewestSamples ? steady_rise(levels) : std::nullopt;
  if (!rise || last.number <= first.number) return std::nullopt;
  const auto [from, to] = *rise;
  const double bytes = to.value - from.value;
  if (bytes < std::max(512 * kMebibyte, from.value / 4)) return std::nullopt;
  const double step_s = (to_seconds(last.begin_ns) - to_seconds(first.begin_ns)) /
                        (static_cast<double>(last.number) - static_cast<double>(first.number));
  return MemoryGrowth{std::nullopt, first.number, last.number,
                      bytes / (to.position - from.position) * step_s};
}

}  // namespace

double JobStep::seconds() const {
  return std::accumulate(total_s.begin(), total_s.end(), 0.0) / ranks;
}

// Ranks step together, so the nth completed step of each is the same step.
void merge_steps(std::vector<JobStep>& steps, const store::ProcessLog& log) {
  const double share = 1 / static_cast<double>(log.ranks_per_batch());
  MemoryOfSteps memory(log);
  std::size_t index = 0;
  for_each_step(log, [&](const store::Step& step, bool is_steady) {
    if (index == steps.size()) steps.push_back({step.number, log.process.attempt});
    JobStep& merged = steps[index++];
    merged.skipped |= step.outcome == store::StepOutcome::skipped;
    merged.is_steady &= is_steady;
    ++merged.ranks;
    add_phases(merged.total_s, step);
    merged.samples += share * static_cast<double>(step.figures.or_zero(StepField::samples));
    merged.slots += share * static_cast<double>(step.figures.or_zero(StepField::slots));
    merged.real_tokens += share * static_cast<double>(step.figures.or_zero(StepField::real_tokens));
    if (const store::Memory* own = memory.of(step.number);
        own != nullptr && store::total(own->at_peak) > store::total(merged.at_peak)) {
      merged.at_peak = own->at_peak;
    }
    add_exposed(merged, log, step.number);
  });
}

StepCounts count_steps(const std::vector<JobStep>& steps) {
  StepCounts counts;
  if (steps.empty()) return counts;
  std::vector<std::int64_t> numbers;
  std::vector<double> seconds;
  for (const JobStep& step : steps) {
    numbers.push_back(step.number);
    seconds.push_back(step.seconds());
  }
  std::ranges::sort(numbers);
  counts.count = std::ssize(steps);
  counts.redone = std::ssize(std::ranges::unique(numbers));
  counts.skipped = std::ranges::count(steps, true, &JobStep::skipped);
  counts.median_s = median(std::move(seconds));
  return counts;
}

void add_steady_steps(SteadySteps& total, const store::ProcessLog& log) {
  for_each_step(log, [&](const store::Step& step, bool is_steady) {
    if (!is_steady) return;
    ++total.count;
    add_phases(total.total_s, step);
    const store::StepCommunication* communication = log.collectives.of_step(step.number);
    if (communication == nullptr || !exposed_ns(communication->times)) return;
    StepPhases& exposed_s = total.exposed_s ? *total.exposed_s : total.exposed_s.emplace();
    for (store::PhaseId phase = 0; phase < store::kStepPhaseCount; ++phase) {
      exposed_s[phase] += to_seconds(communication->times.or_zero(store::exposed_field(phase)));
    }
  });
}

std::optional<MemoryGrowth> memory_growth_of(const store::ProcessLog& log) {
  std::optional<MemoryGrowth> growth = tensor_growth(log);
  if (!growth) growth = process_growth(log);
  if (!growth || log.samples.empty()) return growth;
  const auto& host = log.samples.back().figures;
  const auto limit = host.get(SampleField::memory_limit_bytes);
  const auto used = host.get(SampleField::memory_used_bytes);
  const bool on_host =
      !growth->category || (log.memory_source && log.memory_source->device == "cpu");
  if (on_host && limit && used) {
    growth->room_bytes = std::max(static_cast<double>(*limit) - static_cast<double>(*used), 0.0);
  }
  return growth;
}

}  // namespace stepscope::analyze
