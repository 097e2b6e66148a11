#include "record/recorder.hpp"

#include <algorithm>

#include "base/limits.hpp"
#include "base/secrets.hpp"

namespace stepscope::record {
namespace {

std::chrono::nanoseconds to_timeout(double seconds) {
  constexpr double kYear = 365.0 * 24 * 3600;  // Stands for "for ever", and does not overflow.
  return std::chrono::duration_cast<std::chrono::nanoseconds>(
      std::chrono::duration<double>(std::min(seconds, kYear)));
}

}  // namespace

Recorder::Parts::Parts(const Attempt& attempt, const RunOptions& options)
    : journal(attempt.writer),
      monitor(std::make_unique<Monitor>(attempt.clock, journal, queue)),
      steps(attempt.clock, journal, queue, options.resume_from_step.value_or(0),
            options.scan_steps) {}

Recorder::Recorder(const std::filesystem::path& directory, const AttemptOptions& options)
    : Recorder(begin_attempt(directory, options), options.run) {}

Recorder::Recorder(const Attempt& attempt, const RunOptions& options)
    : directory_(attempt.log.path.parent_path()),
      log_file_(attempt.log),
      world_size_(attempt.world_size),
      clock_(attempt.clock),
      finish_timeout_(to_timeout(options.finish_timeout_s)),
      parts_(std::make_unique<Parts>(attempt, options)) {}

Recorder::~Recorder() {
  close(Status::finished, {});
  // In a forked child the threads are gone and their locks may be held: nothing can be torn down.
  if (fork_.forked()) [[maybe_unused]]
    const Parts* abandoned = parts_.release();
}

void Recorder::log(std::span<const Metric> metrics, std::optional<std::int64_t> step) {
  thread_local std::vector<std::string_view> names;
  thread_local std::vector<double> values;
  while (!metrics.empty()) {
    const auto chunk = metrics.first(std::min(metrics.size(), kMaxValuesPerRecord));
    metrics = metrics.subspan(chunk.size());
    names.clear();
    values.clear();
    for (const Metric& metric : chunk) {
      names.push_back(metric.name);
      values.push_back(metric.value);
    }
    if (const std::optional<std::uint32_t> group = series_names().group(names)) {
      log(*group, values, step);
    } else if (chunk.size() > 1) {
      for (const Metric& metric : chunk) log({&metric, 1}, step);
    }
  }
}

void Recorder::mark_exception() {
  // Outer scopes see the same exception. A later one is told from it by a step having completed.
  if (exception_position_ && exception_step_ == steps().last_step()) return;
  exception_position_ = journal().position().load();
  exception_step_ = steps().last_step();
}

void Recorder::pop_phase(bool by_exception) {
  if (by_exception) mark_exception();
  if (steps().pop() == store::id_of(Phase::checkpoint) && !by_exception) {
    journal().write(store::to_note(store::CheckpointNote{steps().last_step()}));
  }
}

void Recorder::abandon_step() {
  mark_exception();
  steps().abandon_step();
}

bool Recorder::attach_tap(memory::TapPoint point) {
  detach_tap();
  parts_->tap = memory::CpuTap::attach(point, memory_events());
  return parts_->tap != nullptr;
}

bool Recorder::attach_cuda_tap(int device_index, std::string_view library) {
  detach_tap();
  parts_->cuda_tap = memory::CudaTap::attach(device_index, memory_events(), library);
  return parts_->cuda_tap != nullptr;
}

void Recorder::detach_tap() {
  parts_->tap.reset();
  parts_->cuda_tap.reset();
}

void Recorder::restart_ledger() {
  memory_events().push({memory::EventKind::restart, 0, memory_events().losses()});
  if (parts_->cuda_tap) parts_->cuda_tap->restate_total();
}

void Recorder::leave_host_memory() {
  detach_tap();
  memory_events().push({memory::EventKind::leave_host});
  // The host's last windows must be written before any from counters.
  monitor().catch_up();
}

void Recorder::saw_counters(const memory::Counters& counters) {
  if (const auto memory = parts_->counted.read(counters, steps().last_step())) {
    parts_->monitor->write_counted(*memory);
  }
}

void Recorder::sample_device(std::string uuid, std::string library) {
  parts_->device_sampler = std::make_unique<DeviceSampler>(
      clock_, journal(), memory_events().device_levels(), std::move(uuid), std::move(library));
}

bool Recorder::stop(Status status, const std::string& reason) {
  if (fork_.forked() || closed_.exchange(true)) return false;
  const bool clean = status == Status::finished;
  if (!clean) mark_exception();
  detach_tap();
  end_ = {status, redact_message(reason), steps().finish(clean)};
  return true;
}

bool Recorder::finish() {
  parts_->device_sampler.reset();
  parts_->monitor.reset();
  parts_->queue_lease.reset();
  const store::Position last = journal().position().load();
  journal().write(end_.status == Status::finished ? last : exception_position_.value_or(last));
  return journal().close(end_, finish_timeout_);
}

}  // namespace stepscope::record
