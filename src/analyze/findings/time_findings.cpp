#include <fmt/format.h>

#include <algorithm>

#include "analyze/advice/remedies.hpp"
#include "analyze/findings/findings.hpp"
#include "analyze/findings/pace.hpp"

namespace stepscope::analyze {
namespace {

using store::id_of;

/// Below this, a share is of too little time to matter.
constexpr double kLeastTotalS = 0.5;

std::optional<Finding> heavy_phase(const Summary& summary, const std::string& phase, double share,
                                   Advice advice) {
  // One rank may save or evaluate while the rest wait in some other phase.
  double seconds = 0;
  for (const RankSummary& rank : summary.ranks) {
    seconds = std::max(seconds, rank.throughput.time.of(phase));
  }
  if (summary.steps.count < kFewestSteadySteps || seconds < kLeastTotalS ||
      seconds < share * training_s(summary)) {
    return std::nullopt;
  }
  advice.remedy = less_often(summary, phase, seconds);
  return costing_time(
      summary, phase + "_heavy",
      fmt::format("The run spent {} in {}, and {} in its {}.", format_seconds(seconds), phase,
                  format_seconds(summary.throughput.time.in_steps_s()),
                  counted(summary.steps.count, "step")),
      seconds, advice, phase);
}

/// A typical steady step's wait for data, and the most that the whole run can have waited.
struct DataWait {
  double step_s = 0;
  double data_s = 0;
  double most_s = 0;
};

std::optional<DataWait> wait_on_host(const Summary& summary) {
  std::vector<Pace> paces = paces_of(summary);
  if (paces.empty()) return std::nullopt;
  const double step_s = typical_pace(paces).step_s();
  // The Trainer gathers its count of labels in `data`, so there all wait for one rank's loader.
  std::ranges::transform(paces, paces.begin(), own_work);
  return DataWait{step_s, typical_pace(paces).phase_s[id_of(Phase::data)],
                  summary.throughput.time.of("data")};
}

// Loading costs nothing while the device works off its queue. Of the ranks it takes the middle one.
std::optional<DataWait> wait_on_device(const Devices& devices) {
  std::vector<DataWait> waits;
  for (const auto& [rank, use] : devices.ranks) {
    if (use.pace.steps < kFewestSteadySteps || !devices.time) continue;
    const auto steps = static_cast<double>(use.pace.steps);
    waits.push_back(
        {use.pace.time.total_s() / steps, use.pace.starved_s / steps, devices.time->idle_s});
  }
  if (waits.empty()) return std::nullopt;
  std::ranges::sort(waits, {}, &DataWait::data_s);
  return waits[(waits.size() - 1) / 2];
}

std::string workers_phrase(const LoaderUse& loader, double busy) {
  return fmt::format(" The loader's {} ran for {} of the time{}.",
                     counted(loader.workers, "worker"), format_percent(std::min(busy, 1.0), 1),
                     busy < 0.5 ? ", and else were blocked, as on a disk or a network" : "");
}

Advice against_padding(const Summary& summary, double padded, double passes_s) {
  return {has_fixed_width(summary)
              ? "Every batch is as wide as the next. Pad each to its longest example and not to a "
                "fixed length, or pack several examples into each row."
              : "Batch examples of like length together, or pack several into each row.",
          {},
          less_padding(summary, padded, passes_s)};
}

}  // namespace

std::optional<Finding> data_bound(const Summary& summary) {
  const Devices& devices = summary.devices;
  const std::optional<DataWait> wait =
      devices.time ? wait_on_device(devices) : wait_on_host(summary);
  if (!wait || wait->data_s < std::max(kLeastPerStepS, 0.2 * wait->step_s)) return std::nullopt;
  const std::string step = format_seconds(wait->step_s);
  const std::string data = format_seconds(wait->data_s);
  std::string evidence =
      devices.time
          ? fmt::format("In a step of {}, the device sits idle for {} until its data comes.", step,
                        data)
          : fmt::format("A step of {} waits {} for its data.", step, data);
  if (!devices.time && !devices.ranks.empty()) {
    evidence += " This is host time, and the device may have been busy for part of it.";
  }
  const RankSummary& first = summary.ranks.front();
  const std::optional<double> busy = first.loader ? first.loader->busy.value() : std::nullopt;
  evidence += busy ? workers_phrase(*first.loader, *busy) : code_phrase(first, "data");
  return costing_time(
      summary, "data_bound", evidence,
      std::min(wait->data_s * static_cast<double>(summary.steps.count), wait->most_s),
      {"Give the DataLoader more num_workers and persistent_workers=True, or prepare the "
       "examples ahead of training.",
       {{kTransformers,
         "Prepare the examples ahead of training, as with dataset.map, or give the loader more "
         "cores."},
        {kTorchtune, "Prepare the examples ahead of training, or read them from a faster disk."}},
       more_loader_workers(summary, wait->data_s)},
      devices.time ? "" : "data");
}

std::optional<Finding> padding(const Summary& summary) {
  const TokenCounts& counts = summary.throughput.counts;
  if (!counts.slots || !counts.real || *counts.slots <= 0) return std::nullopt;
  const auto slots = static_cast<double>(*counts.slots);
  const double padded = slots - static_cast<double>(*counts.real);
  if (padded < 0.35 * slots) return std::nullopt;
  const Time& host = summary.throughput.time;
  const std::optional<DeviceTime>& device = summary.devices.time;
  const double passes_s = device ? device->of(Phase::forward) + device->of(Phase::backward)
                                 : host.of("forward") + host.of("backward");
  return costing_time(summary, "padding",
                      fmt::format("{} of the input is padding: {} slots held {} real tokens.",
                                  format_percent(padded, slots), format_count(*counts.slots),
                                  format_count(*counts.real)),
                      std::min(padded / slots, 1.0) * passes_s,
                      against_padding(summary, std::min(padded / slots, 1.0), passes_s));
}

std::optional<Finding> checkpoint_heavy(const Summary& summary) {
  return heavy_phase(
      summary, "checkpoint", 0.2,
      {"Save less often or to a faster disk, or in the background with "
       "torch.distributed.checkpoint.async_save.",
       {{kTransformers, "Save less often, or put output_dir on a faster disk."},
        {kLightning,
         "Raise ModelCheckpoint's every_n_train_steps, or add the AsyncCheckpointIO plugin."}}});
}

std::optional<Finding> evaluation_heavy(const Summary& summary) {
  return heavy_phase(
      summary, "evaluation", 0.3,
      {"Evaluate less often, on fewer examples, or in larger batches.",
       {{kLightning,
         "Raise val_check_interval or check_val_every_n_epoch, or lower limit_val_batches."}}});
}

std::optional<PhaseTime> unexplained_time(const Summary& summary) {
  const std::optional<DeviceTime>& device = summary.devices.time;
  // A host spends its time in steps wherever it happens to wait for its device.
  PhaseTime largest{"data and other", device ? device->idle_s : 0};
  double seconds = largest.seconds;
  for (const PhaseTime& phase : summary.throughput.time.phases) {
    constexpr std::array kExpected = {"startup", "shutdown", "forward", "backward", "optimizer"};
    if (std::ranges::count(kExpected, phase.name) > 0 || (device && phase.inside_steps)) continue;
    seconds += phase.seconds;
    if (phase.seconds > largest.seconds) largest = phase;
  }
  if (seconds < std::max(kLeastTotalS, training_s(summary) / 3)) return std::nullopt;
  return PhaseTime{largest.name, seconds};
}

std::optional<Finding> lost_work(const Summary& summary) {
  if (summary.steps.redone == 0 || summary.attempts.size() < 2) return std::nullopt;
  const double lost_s = summary.steps.lost_s;
  if (lost_s < 0.02 * training_s(summary)) return std::nullopt;
  return costing_time(
      summary, "lost_work",
      fmt::format("{} had to be done again after {}.", counted(summary.steps.redone, "step"),
                  counted(std::ssize(summary.attempts) - 1, "restart")),
      lost_s,
      {"Save a checkpoint more often, and on SIGTERM if the job is pre-empted.",
       {{kLightning, "Lower ModelCheckpoint's every_n_train_steps."}},
       more_checkpoints(summary)});
}

}  // namespace stepscope::analyze
