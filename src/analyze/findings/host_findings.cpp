// Findings about a device that waits for its host.
#include <fmt/format.h>

#include <algorithm>

#include "analyze/advice/remedies.hpp"
#include "analyze/findings/findings.hpp"
#include "analyze/findings/pace.hpp"

namespace stepscope::analyze {
namespace {

/// The share of a steady step in which the mean device waits for its data.
double starved_share(const Devices& devices) {
  double starved_s = 0;
  double total_s = 0;
  for (const auto& [rank, use] : devices.ranks) {
    starved_s += use.pace.starved_s;
    total_s += use.pace.time.total_s();
  }
  return total_s > 0 ? starved_s / total_s : 0;
}

double all_steps_s(const Summary& summary, double step_s) {
  return step_s * static_cast<double>(summary.steps.count);
}

/// The most of a step that waits can cost: while it waits the host queues nothing, but that matters
/// only as far as the device later idles.
double lost_to_waits_s(const Summary& summary, const DeviceWaits& waits) {
  const double idle = 1 - summary.devices.busy.value_or(0) - starved_share(summary.devices);
  return std::min(waits.step_s, idle * summary.steady.step_s());
}

Advice against_idling(const Summary& summary, double busy) {
  const bool has_room = device_fullness(summary).value_or(1) < 0.5;
  std::string text = has_room
                         ? "Use a larger batch: it is nearly free until the device is busy, and "
                           "there is memory for it."
                         : "There may be no memory for a larger batch. Take Python work out of "
                           "the step.";
  if (summary.compiles.empty()) {
    text += " Or compile the model with torch.compile, which launches fewer kernels.";
  }
  const std::optional<Remedy> larger = larger_micro_batches(summary, busy);
  return {text, {}, larger ? larger : compiling(summary)};
}

}  // namespace

std::optional<Finding> host_bound(const Summary& summary) {
  const std::optional<double> busy = summary.devices.busy;
  if (!busy || summary.steady.steps < kFewestSteadySteps) return std::nullopt;
  const double step_s = summary.steady.step_s();
  const double starved = starved_share(summary.devices);
  double idle = 1 - *busy - starved;
  if (const auto waits = device_waits_of(summary); waits && sync_heavy(summary)) {
    idle -= lost_to_waits_s(summary, *waits) / step_s;
  }
  for (const auto narrower : {slow_code, stalls, gc_heavy, reward_heavy}) {
    idle -= narrower(summary).value_or(Finding{}).cost_s.value_or(0) / all_steps_s(summary, step_s);
  }
  // Beside a slow loader the samples swing widely, so it takes more to blame the rest of the host.
  const double least = data_bound(summary) ? 0.8 * (1 - starved) : 0.25;
  if (idle < least || idle * step_s < kLeastPerStepS) return std::nullopt;
  std::string evidence = fmt::format(
      "Kernels run for only {} of a {} step: the device waits for the host to launch them.",
      format_percent(*busy, 1), format_seconds(step_s));
  if (const auto kernels = kernel_mix_of(summary); kernels && kernels->launches > 0) {
    evidence += fmt::format(" In the profile, the mean kernel takes {}.",
                            format_seconds(kernels->busy_s / kernels->launches));
  }
  return costing_time(summary, "host_bound", evidence, all_steps_s(summary, idle * step_s),
                      against_idling(summary, *busy));
}

std::optional<Finding> sync_heavy(const Summary& summary) {
  // A framework's own loop waits about six times for each micro-batch.
  constexpr double kManyPerMicroBatch = 15;
  const std::optional<DeviceWaits> waits = device_waits_of(summary);
  if (!waits || summary.steady.steps < kFewestSteadySteps) return std::nullopt;
  const double micro_batches = summary.memory.peak.value_or(Peak{}).micro_batches;
  const double step_s = summary.steady.step_s();
  const double lost_s = lost_to_waits_s(summary, *waits);
  if (!summary.devices.busy || *summary.devices.busy > 0.85 ||
      waits->per_step < kManyPerMicroBatch * micro_batches ||
      lost_s < std::max(kLeastPerStepS, 0.03 * step_s)) {
    return std::nullopt;
  }
  std::string evidence = fmt::format(
      "The host waits for the device {:.0f} times a step, for {} of {}, and each wait empties the "
      "device's queue: kernels run for {} of the step.",
      waits->per_step, format_seconds(waits->step_s), format_seconds(step_s),
      format_percent(*summary.devices.busy, 1));
  if (const std::optional<store::WaitSiteNote>& site = summary.devices.wait_site) {
    evidence += fmt::format(" {} of the waits come from {}:{}, in {}.", format_count(site->waits),
                            site->file, site->line, site->function);
  }
  return costing_time(
      summary, "sync_heavy", evidence, all_steps_s(summary, lost_s),
      {"Keep values on the device. .item(), .cpu(), .tolist(), nonzero(), a boolean index and `if "
       "tensor:` each wait. Collect such values in a tensor, and read it once in many steps."});
}

}  // namespace stepscope::analyze
