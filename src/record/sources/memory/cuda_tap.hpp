// Sees every allocation and free of torch's CUDA caching allocator on one device. The allocator
// reports each to the profiler, whether that is on or off, and the tap patches that import.
#pragma once

#include <memory>
#include <string_view>

#include "record/sources/memory/event_queue.hpp"

namespace stepscope::memory {

/// Feeds a queue and its levels for as long as it exists. A process has one at most.
class CudaTap {
 public:
  /// Null if the library is not loaded, lacks the import, or is already tapped. Another allocator
  /// back end leaves the tap blind, so the caller allocates and compares it with torch's counters.
  static std::unique_ptr<CudaTap> attach(int device_index, EventQueue& queue,
                                         std::string_view library);
  CudaTap(const CudaTap&) = delete;
  CudaTap& operator=(const CudaTap&) = delete;
  ~CudaTap();

  /// Tells a ledger that has just restarted how much is allocated.
  void restate_total();

 private:
  explicit CudaTap(EventQueue& queue) : queue_(queue) {}

  EventQueue& queue_;
  ForkWatch fork_;
};

}  // namespace stepscope::memory
