// What one process's Memory records add up to. Each record covers a window of time: a step, a
// stretch between steps, the first part of a long one of those, or one that is still open.
#pragma once

#include <optional>
#include <vector>

#include "store/records.hpp"

namespace stepscope::steps {

class MemoryHistory {
 public:
  struct Window {
    store::Memory memory;
    std::int64_t peak_bytes = 0;
    std::vector<store::LargeBlock> largest{};
  };

  /// Returns the whole memory of a step, if this record closes one. It is valid while the record
  /// is, and until the next call. `is_counted` says that the record is from torch's counters.
  const store::Memory* add(const store::Memory& window, bool is_counted);
  void add(const store::LargestBlocks& largest);
  /// Forgets the host's windows.
  void add(const store::DeviceMemoryBegins& begins);

  /// The window with the highest peak; null if there is none.
  [[nodiscard]] const Window* highest() const;
  /// Each category's own maximum.
  [[nodiscard]] store::BytesByCategory max() const;
  [[nodiscard]] std::optional<std::int64_t> after_init_bytes() const { return after_init_bytes_; }
  /// What was live at the end of the latest window.
  [[nodiscard]] const store::BytesByCategory& last() const { return last_; }

 private:
  std::optional<Window> highest_closed_;
  std::optional<Window> open_;
  bool last_is_highest_ = false;
  store::BytesByCategory max_{};
  store::BytesByCategory last_{};
  bool has_whole_window_ = false;
  std::optional<std::int64_t> after_init_bytes_;
  std::optional<store::Memory> first_parts_;
  store::Memory joined_;
  std::uint64_t closed_windows_ = 0;
  /// Another thread writes these, so a few may come before the record that ends the host's.
  std::vector<store::Memory> first_counted_;
};

}  // namespace stepscope::steps
