// How full torch's allocator for a device is. One thread at a time writes, and any may read.
#pragma once

#include <atomic>
#include <cstdint>

namespace stepscope::memory {

struct DeviceLevels {
  static constexpr std::int64_t kUnknown = -1;

  std::atomic<std::int64_t> allocated{kUnknown};
  std::atomic<std::int64_t> reserved{kUnknown};  ///< Allocated, or cached for reuse.
  std::atomic<std::int64_t> peak_reserved{kUnknown};
  std::atomic<std::int64_t> failed_request{
      kUnknown};  ///< The latest request that could not be met.
  std::atomic<std::int64_t> allocated_at_failure{kUnknown};
  std::atomic<std::int64_t> reserved_at_failure{kUnknown};

  void set(std::int64_t allocated_bytes, std::int64_t reserved_bytes) {
    allocated.store(allocated_bytes, std::memory_order_relaxed);
    reserved.store(reserved_bytes, std::memory_order_relaxed);
    raise_peak(reserved_bytes);
  }

  void raise_peak(std::int64_t reserved_bytes) {
    if (reserved_bytes > peak_reserved.load(std::memory_order_relaxed)) {
      peak_reserved.store(reserved_bytes, std::memory_order_relaxed);
    }
  }

  void forget() {
    allocated = reserved = peak_reserved = kUnknown;
    failed_request = allocated_at_failure = reserved_at_failure = kUnknown;
  }
};

}  // namespace stepscope::memory
