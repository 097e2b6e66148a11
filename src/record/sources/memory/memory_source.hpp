// Where a recorder's memory figures come from: a tap on the host's allocator, a tap on a device's,
// or torch's counters. The training thread calls it.
#pragma once

#include <memory>
#include <string_view>

#include "record/monitor.hpp"
#include "record/source.hpp"
#include "record/sources/memory/counted_memory.hpp"
#include "record/sources/memory/cpu_tap.hpp"
#include "record/sources/memory/cuda_tap.hpp"

namespace stepscope::record {

class MemorySource : public Source {
 public:
  MemorySource(memory::EventQueue& queue, Monitor& monitor)
      : queue_(queue), monitor_(monitor), counted_(queue.device_levels()) {}

  /// Each replaces any tap that is attached. False if the new one could not be.
  bool attach_tap(memory::TapPoint point) {
    detach_tap();
    cpu_tap_ = memory::CpuTap::attach(point, queue_);
    return cpu_tap_ != nullptr;
  }
  bool attach_cuda_tap(int device_index, std::string_view library) {
    detach_tap();
    cuda_tap_ = memory::CudaTap::attach(device_index, queue_, library);
    return cuda_tap_ != nullptr;
  }
  void detach_tap() {
    cpu_tap_.reset();
    cuda_tap_.reset();
  }

  /// Empties the ledger. A walk of the model must then register the tensors that exist.
  void restart_ledger() {
    queue_.push({memory::EventKind::restart, 0, queue_.losses()});
    if (cuda_tap_) cuda_tap_->restate_total();
  }

  /// From now on memory means a device's. The ledger is paused until it is restarted.
  void leave_host() {
    detach_tap();
    queue_.push({memory::EventKind::leave_host});
    monitor_.catch_up();  // The host's last windows must be written before any from counters.
  }

  void saw_owned(Category category, std::int64_t bytes) { counted_.set_owned(category, bytes); }
  void saw_counters(const memory::Counters& counters, std::int64_t step) {
    if (const auto memory = counted_.read(counters, step)) monitor_.write_counted(*memory);
  }

  void stop() override { detach_tap(); }

 private:
  memory::EventQueue& queue_;
  Monitor& monitor_;
  std::unique_ptr<memory::CpuTap> cpu_tap_;
  std::unique_ptr<memory::CudaTap> cuda_tap_;
  memory::CountedMemory counted_;
};

}  // namespace stepscope::record
