// Sees every allocation and free of torch's CPU allocator, by patching libc10's own imports.
// Only function names are relied on: copies of c10's classes would break between torch versions.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "record/sources/memory/event_queue.hpp"

namespace stepscope::memory {

enum class TapPoint : std::uint8_t {
  allocator,  ///< c10::alloc_cpu and c10::free_cpu.
  libc,       ///< posix_memalign and free, below them. Blind where torch uses mimalloc.
};

/// Feeds a queue for as long as it exists. A process has one at most.
class CpuTap {
 public:
  /// Null if the library is not loaded, lacks the imports, or is already tapped. A tap that
  /// attaches may still be blind, so the caller allocates a tensor and looks at the queue.
  static std::unique_ptr<CpuTap> attach(TapPoint point, EventQueue& queue,
                                        std::string_view library = "libc10.so");
  CpuTap(const CpuTap&) = delete;
  CpuTap& operator=(const CpuTap&) = delete;
  ~CpuTap();

 private:
  explicit CpuTap(TapPoint point) : point_(point) {}

  TapPoint point_;
  ForkWatch fork_;
};

}  // namespace stepscope::memory
