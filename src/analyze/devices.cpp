#include "analyze/devices.hpp"

#include <algorithm>
#include <numeric>

#include "analyze/gaps.hpp"
#include "analyze/throughput.hpp"
#include "analyze/timeline.hpp"

namespace stepscope::analyze {
namespace {

using store::AllocatorField;
using store::id_of;
using store::PhaseId;
using store::StepField;

bool is_timed(const store::Step& step) {
  return step.figures.get(StepField::device_idle_ns).has_value();
}

void add_to(DeviceTime& total, const DeviceTime& part, double weight = 1) {
  for (PhaseId phase = 0; phase < store::kStepPhaseCount; ++phase) {
    total.phases_s[phase] += part.phases_s[phase] * weight;
  }
  total.idle_s += part.idle_s * weight;
}

void add_to(std::optional<DeviceTime>& total, const DeviceTime& part) {
  add_to(total ? *total : total.emplace(), part);
}

DeviceTime time_of(const store::StepFigures& figures) {
  DeviceTime time;
  for (PhaseId phase = 0; phase < store::kStepPhaseCount; ++phase) {
    time.phases_s[phase] = to_seconds(figures.or_zero(store::device_time_field(phase)));
  }
  time.idle_s = to_seconds(figures.or_zero(StepField::device_idle_ns));
  return time;
}

void add_pace(DevicePace& pace, const store::ProcessLog& log) {
  for_each_step(log, [&pace](const store::Step& step, bool is_steady) {
    if (!is_steady || !is_timed(step)) return;
    const DeviceTime time = time_of(step.figures);
    ++pace.steps;
    add_to(pace.time, time);
    pace.starved_s += std::min(time.of(Phase::data), time.idle_s);
  });
}

void add_allocator(DeviceUse& use, const store::ProcessLog& log) {
  const auto& state = log.device.allocator;
  use.reserved_bytes = std::max(use.reserved_bytes, state.get(AllocatorField::peak_reserved_bytes));
  if (const auto bytes = state.get(AllocatorField::refused_bytes)) {
    const std::int64_t allocated = state.or_zero(AllocatorField::allocated_at_refusal_bytes);
    use.refusals[log.process.attempt] = {
        *bytes, allocated, state.or_zero(AllocatorField::reserved_at_refusal_bytes) - allocated};
  }
}

/// What tensors can still take: the cache gives way to them, and the other holders do not.
void set_room(RankSummary& rank, const DeviceUse& use) {
  const Memory& memory = rank.memory;
  if (!rank.growth || !rank.growth->category || !memory.limit_bytes || !memory.peak) return;
  const MemoryHolders held = use.holders.value_or(MemoryHolders{});
  const double others = static_cast<double>(held.used) - static_cast<double>(held.allocated) -
                        static_cast<double>(held.cached);
  rank.growth->room_bytes = std::max(
      static_cast<double>(*memory.limit_bytes) - static_cast<double>(memory.peak->bytes) - others,
      0.0);
}

void explain_samples(Summary& summary, const DeviceUse& use) {
  const std::array<std::pair<const char*, bool>, 5> figures = {
      {{"utilization", use.utilization.count > 0},
       {"power_w", use.power_w.count > 0},
       {"energy_j", use.energy_j.has_value()},
       {"temperature_c", use.temperature_c.has_value()},
       {"throttled_s", use.throttling.has_value()}}};
  for (const auto& [name, is_known] : figures) {
    if (is_known) continue;
    explain(summary, std::string("ranks.device.") + name,
            "NVML did not give it; it does not for every device, or for a MIG slice");
  }
  if (!use.holders) {
    explain(summary, "ranks.device.memory_bytes",
            "no reading of the device's memory by NVML could be set against torch's");
  } else if (!use.holders->other_processes) {
    explain(summary, "ranks.device.memory_bytes",
            "NVML does not tell this process from the others on the device, as in some containers");
  }
}

}  // namespace

double DeviceTime::total_s() const {
  return std::accumulate(phases_s.begin(), phases_s.end(), 0.0);
}

const DeviceUse* Devices::of_rank(int rank) const {
  const auto found = ranks.find(rank);
  return found != ranks.end() ? &found->second : nullptr;
}

bool is_from_counters(const Memory& memory) {
  return memory.source && memory.source->method == "counters";
}

void DevicesTally::add(const store::ProcessLog& log) {
  if (!log.device.identity) return;
  DeviceUse& use = devices_.ranks[log.process.rank];
  use.identity = *log.device.identity;
  add_time(use, log);
  add_pace(use.pace, log);
  add_allocator(use, log);
  add_samples(use, log.device);
  has_samples_ |= !log.device.samples.empty();
  devices_.reserved_bytes = std::max(devices_.reserved_bytes, use.reserved_bytes);
}

void DevicesTally::add_time(DeviceUse& use, const store::ProcessLog& log) {
  store::StepFigures totals;
  for (const store::Step& step : log.steps) {
    totals.add(step.figures);
    if (step.outcome == store::StepOutcome::unfinished) continue;
    ++steps_;
    if (!is_timed(step)) ++untimed_steps_;
  }
  if (!totals.get(StepField::device_idle_ns)) return;
  add_to(use.time, time_of(totals));
  add_to(devices_.attempts[log.process.attempt], time_of(totals));
  ++timed_ranks_[log.process.attempt];
}

void DevicesTally::explain_time(Summary& summary) const {
  if (untimed_steps_ == 0 && summary.devices.time) return;
  explain(summary, "time.device_phases_s",
          !summary.devices.time
              ? "no step was timed on the device from its start to its end"
              : "it leaves out " + std::to_string(untimed_steps_) + " of the ranks' " +
                    std::to_string(steps_) +
                    " steps: the device had not finished them, or could not be timed throughout");
}

void DevicesTally::finish(Summary& summary) {
  if (devices_.ranks.empty()) return;
  for (auto& [attempt, time] : devices_.attempts) {
    add_to(time, std::exchange(time, {}), 1.0 / timed_ranks_[attempt]);
    add_to(devices_.time, time);
  }
  summary.devices = std::move(devices_);
  explain_time(summary);
  if (!has_samples_) explain(summary, "ranks.device", "NVML gave no sample of the device");
  for (RankSummary& rank : summary.ranks) {
    const DeviceUse* use = summary.devices.of_rank(rank.rank);
    if (use == nullptr) continue;
    set_room(rank, *use);
    if (has_samples_) explain_samples(summary, *use);
    if (!rank.memory.limit_bytes) {
      explain(summary, "memory.limit_bytes", "torch does not say how much memory the device has");
    }
  }
}

}  // namespace stepscope::analyze
