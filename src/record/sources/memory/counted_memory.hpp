// Memory on a device whose allocator cannot be tapped, from torch's counters, read after each step.
//
// torch's peaks are since they were last reset, which others may do at any time and we never do.
// A peak that has not moved since the first reading may be older than the run, and is not used.
#pragma once

#include <cstdint>
#include <optional>

#include "record/sources/memory/device_levels.hpp"
#include "store/records.hpp"

namespace stepscope::memory {

struct Counters {
  std::int64_t allocated = 0;
  std::int64_t reserved = 0;
  std::optional<std::int64_t> peak_allocated;
  std::optional<std::int64_t> peak_reserved;
};

class CountedMemory {
 public:
  explicit CountedMemory(DeviceLevels& levels) : levels_(levels) {}

  /// What a walk of the model found in a category.
  void set_owned(Category category, std::int64_t bytes) {
    owned_[store::index_of(category)] = bytes;
  }

  /// The first reading is from before any step. Nothing if the device keeps no peak.
  std::optional<store::Memory> read(const Counters& now, std::int64_t step);

 private:
  [[nodiscard]] store::BytesByCategory divide(std::int64_t bytes) const;

  DeviceLevels& levels_;
  store::BytesByCategory owned_{};
  std::optional<Counters> first_;
};

}  // namespace stepscope::memory
