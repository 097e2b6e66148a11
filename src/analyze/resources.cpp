#include "analyze/resources.hpp"

#include <algorithm>
#include <span>

#include "analyze/scans.hpp"
#include "analyze/throughput.hpp"

namespace stepscope::analyze {
namespace {

using store::SampleField;

/// Those of the training device. The host is measured until the model is found on another.
std::span<const store::Memory> windows_of(const store::ProcessLog& log) {
  if (!log.memory_source || log.memory_source->method.empty()) return {};
  return std::span(log.memory).subspan(std::min(log.device.host_windows, log.memory.size()));
}

void raise_each(store::BytesByCategory& maxima, const store::BytesByCategory& other) {
  for (std::size_t i = 0; i < maxima.size(); ++i) maxima[i] = std::max(maxima[i], other[i]);
}

/// The last micro-batch's shape tells how many make a step. Without it, each sample may be one.
void add_batch(Peak& peak, const store::ProcessLog& log) {
  const std::vector<std::int64_t> shape = log.position.value_or(store::Position{}).batch_shape;
  const double rows = shape.empty() ? 1 : std::max(static_cast<double>(shape[0]), 1.0);
  const auto step = std::ranges::find(log.steps, peak.step, &store::Step::number);
  if (step != log.steps.end() && step->outcome != store::StepOutcome::unfinished) {
    peak.step_slots = static_cast<double>(step->figures.or_zero(store::StepField::slots));
    peak.micro_batches =
        std::max(static_cast<double>(step->figures.or_zero(store::StepField::samples)) / rows, 1.0);
  } else if (shape.size() > 1) {
    peak.step_slots = rows * static_cast<double>(shape[1]);
  }
}

Peak peak_of(const store::ProcessLog& log, std::size_t index) {
  const store::Memory& window = log.memory[index];
  Peak peak{store::total(window.at_peak),
            window.peak_step,
            log.phase_name(window.peak_phase),
            log.process.rank,
            window.at_peak,
            {}};
  if (const auto found = log.largest_blocks.find(index); found != log.largest_blocks.end()) {
    for (const store::LargeBlock& block : found->second.blocks) {
      peak.largest.push_back({block.bytes, block.category, log.phase_name(block.birth_phase)});
    }
  }
  name_blocks(peak, log);
  add_batch(peak, log);
  return peak;
}

/// How much a counter grew from the first sample to the last.
std::optional<std::int64_t> growth(const store::ProcessLog& log, SampleField field) {
  if (log.samples.empty()) return std::nullopt;
  const std::optional<std::int64_t> first = log.samples.front().figures.get(field);
  const std::optional<std::int64_t> last = log.samples.back().figures.get(field);
  if (!first || !last || *first < 0 || *last < *first) return std::nullopt;
  return *last - *first;
}

// The kernel's high-water mark sees between samples, but may date from before the attempt.
std::optional<std::int64_t> peak_rss(const store::ProcessLog& log) {
  const bool mark_is_ours =
      log.process.opened_ns > 0 || growth(log, SampleField::peak_rss_bytes).value_or(0) > 0;
  const SampleField field = mark_is_ours ? SampleField::peak_rss_bytes : SampleField::rss_bytes;
  std::optional<std::int64_t> peak;
  for (const store::Sample& sample : log.samples) peak = std::max(peak, sample.figures.get(field));
  return peak;
}

void keep_fuller(std::optional<store::Sample>& fullest, const store::Sample& sample) {
  const auto share = [](const store::Sample& of) {
    return static_cast<double>(of.figures.or_zero(SampleField::memory_used_bytes)) /
           static_cast<double>(of.figures.or_zero(SampleField::memory_limit_bytes));
  };
  if (sample.figures.or_zero(SampleField::memory_limit_bytes) <= 0) return;
  if (!fullest || share(sample) > share(*fullest)) fullest = sample;
}

}  // namespace

Memory memory_of(const store::ProcessLog& log) {
  Memory memory;
  memory.process_bytes = peak_rss(log);
  memory.source = log.memory_source;
  if (!log.samples.empty() && (!memory.source || memory.source->device == "cpu")) {
    memory.limit_bytes = log.samples.back().figures.get(SampleField::memory_limit_bytes);
  }
  if (log.device.identity && log.device.identity->total_bytes > 0) {
    memory.limit_bytes = log.device.identity->total_bytes;
  }
  const std::span<const store::Memory> windows = windows_of(log);
  if (windows.empty()) return memory;

  // An open window's categories are not final, so they count only if its peak is the run's.
  const auto highest = std::ranges::max_element(
      windows, {}, [](const store::Memory& window) { return store::total(window.at_peak); });
  for (const store::Memory& window : windows) {
    if (window.window != store::MemoryWindow::provisional || &window == &*highest) {
      raise_each(memory.max, window.max);
    }
  }
  const auto first = std::ranges::find_if(windows, [](const store::Memory& window) {
    return window.window != store::MemoryWindow::part;
  });
  if (first != windows.end() && first->window == store::MemoryWindow::between) {
    memory.after_init_bytes = store::total(first->at_end);
  }
  memory.peak = peak_of(log, static_cast<std::size_t>(&*highest - log.memory.data()));
  return memory;
}

std::optional<store::BytesByCategory> last_known_memory(const store::ProcessLog& log) {
  return windows_of(log).empty() ? std::nullopt : std::optional(log.memory.back().at_end);
}

void accumulate(Memory& total, const Memory& part) {
  const bool higher = part.peak && (!total.peak || part.peak->bytes > total.peak->bytes);
  if (higher || (!total.peak && (part.source || !total.source))) {
    total.source = part.source;
    total.peak = part.peak;
    total.limit_bytes = part.limit_bytes;
  }
  raise_each(total.max, part.max);
  total.after_init_bytes = std::max(total.after_init_bytes, part.after_init_bytes);
  total.process_bytes = std::max(total.process_bytes, part.process_bytes);
}

SystemUse system_use_of(const store::ProcessLog& log) {
  SystemUse use;
  if (const auto cpu_ns = growth(log, SampleField::cpu_ns)) use.cpu_s = to_seconds(*cpu_ns);
  use.read_bytes = growth(log, SampleField::read_bytes);
  use.written_bytes = growth(log, SampleField::written_bytes);
  for (const store::Sample& sample : log.samples) keep_fuller(use.fullest, sample);
  return use;
}

void accumulate(SystemUse& total, const SystemUse& part) {
  if (part.cpu_s) total.cpu_s = total.cpu_s.value_or(0) + *part.cpu_s;
  add_known(total.read_bytes, part.read_bytes);
  add_known(total.written_bytes, part.written_bytes);
  if (part.fullest) keep_fuller(total.fullest, *part.fullest);
}

}  // namespace stepscope::analyze
