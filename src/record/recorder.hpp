// One attempt of one process: owns the journal, the step clock and the monitor. The public C++ Run
// and the Python bindings are both thin layers over it.
#pragma once

#include <atomic>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <thread>

#include "record/attempt.hpp"
#include "record/clock/step_clock.hpp"
#include "record/journal.hpp"
#include "record/names.hpp"
#include "record/sources/device/device_sampler.hpp"
#include "record/sources/memory/counted_memory.hpp"
#include "record/sources/memory/cpu_tap.hpp"
#include "record/sources/memory/cuda_tap.hpp"
#include "record/sources/memory/event_queue.hpp"
#include "record/sources/memory/monitor.hpp"

namespace stepscope::record {

class Recorder {
 public:
  /// Throws Error for a wrong option.
  Recorder(const std::filesystem::path& directory, const AttemptOptions& options);
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  ~Recorder();

  /// False once closed, and in a forked child. Callers then use nothing below but `close`
  /// and what follows it.
  [[nodiscard]] bool is_active() const {
    return !closed_.load(std::memory_order_relaxed) && !fork_.forked();
  }

  /// Phases divide one thread's time: that which started the run, until another claims it.
  void claim_training_thread() {
    training_thread_.store(std::this_thread::get_id(), std::memory_order_relaxed);
  }
  [[nodiscard]] bool is_training_thread() const {
    return training_thread_.load(std::memory_order_relaxed) == std::this_thread::get_id();
  }

  StepClock& steps() { return parts_->steps; }
  Journal& journal() { return parts_->journal; }
  SeriesNames& series_names() { return parts_->series_names; }

  void log(std::uint32_t group, std::span<const double> values, std::optional<std::int64_t> step) {
    journal().write_values(group, step.value_or(steps().last_step()), clock_.now_ns(), values);
  }
  void log(std::span<const Metric> metrics, std::optional<std::int64_t> step);

  void push_phase(std::string_view name) { steps().push(parts_->phase_names.id(name)); }
  /// Leaves the innermost phase. If an exception is the cause, the place is kept for `close`.
  void pop_phase(bool by_exception);
  /// Leaves a step by an exception.
  void abandon_step();
  /// Remembers where an exception was first seen, before unwinding moves the position.
  void mark_exception();

  memory::EventQueue& memory_events() { return parts_->queue; }
  [[nodiscard]] const Monitor& monitor() const { return *parts_->monitor; }
  /// Replaces any tap that is attached. False if the new one could not be.
  bool attach_tap(memory::TapPoint point);
  bool attach_cuda_tap(int device_index, std::string_view library);
  void detach_tap();
  /// Empties the ledger, which must then be seeded.
  void restart_ledger();

  /// From now on memory means a device's. The ledger is paused until it is restarted.
  void leave_host_memory();
  memory::CountedMemory& counted_memory() { return parts_->counted; }
  void saw_counters(const memory::Counters& counters);
  /// Starts sampling an NVIDIA device in the background.
  void sample_device(std::string uuid, std::string library);

  /// Stops recording. It does not wait, so it may be called with a lock held that `finish` may not.
  bool stop(Status status, const std::string& reason);
  /// Writes what is left after `stop`. False if the disk did not take it within the finish timeout.
  bool finish();
  void close(Status status, const std::string& reason) {
    if (stop(status, reason)) finish();
  }

  [[nodiscard]] const std::filesystem::path& directory() const { return directory_; }
  [[nodiscard]] const store::LogFile& log_file() const { return log_file_; }
  [[nodiscard]] int rank() const { return log_file_.rank; }
  [[nodiscard]] int world_size() const { return world_size_; }

 private:
  struct Parts {
    Parts(const Attempt& attempt, const RunOptions& options);

    Journal journal;
    memory::EventQueue::Handle queue_lease = memory::EventQueue::acquire();
    memory::EventQueue& queue = *queue_lease;
    std::unique_ptr<Monitor> monitor;
    StepClock steps;
    SeriesNames series_names{journal};
    PhaseNames phase_names{journal};
    std::unique_ptr<memory::CpuTap> tap;
    std::unique_ptr<memory::CudaTap> cuda_tap;
    memory::CountedMemory counted{queue.device_levels()};
    std::unique_ptr<DeviceSampler> device_sampler;
  };

  Recorder(const Attempt& attempt, const RunOptions& options);

  std::filesystem::path directory_;
  store::LogFile log_file_;
  int world_size_;
  AttemptClock clock_;
  std::chrono::nanoseconds finish_timeout_;
  ForkWatch fork_;
  std::atomic<bool> closed_{false};
  std::atomic<std::thread::id> training_thread_{std::this_thread::get_id()};
  std::unique_ptr<Parts> parts_;
  std::optional<store::Position> exception_position_;
  std::int64_t exception_step_ = 0;
  store::EndNote end_;
};

}  // namespace stepscope::record
