// Decides which steps are scanned, and writes their marks.
//
// A step that is asked for but never runs is replaced by the nearest that does: the first, if it
// lies before a resume point, and the last, if training ends sooner. So until the last step asked
// for, the marks of the latest two steps are kept in memory.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "record/journal.hpp"

namespace stepscope::record {

class ScanMarks {
 public:
  ScanMarks(Journal& journal, std::vector<std::int64_t> steps, std::int64_t first_step)
      : journal_(journal), scanned_(std::move(steps)), first_step_(first_step) {
    for (std::int64_t& step : scanned_) step = std::max(step, first_step);
    std::ranges::sort(scanned_);
    steps_ = scanned_;
  }

  [[nodiscard]] bool is_scanned(std::int64_t step) const {
    return std::ranges::binary_search(scanned_, step);
  }

  /// Keeps a step's marks without scanning it, since following modules would slow it down.
  void keep_marks_of(std::int64_t step) {
    step = std::max(step, first_step_);
    steps_.insert(std::ranges::lower_bound(steps_, step), step);
  }

  void allow_more() { spare_scans_ = 3; }

  void saw_first_batch(std::int64_t step, std::int64_t slots) {
    largest_slots_ = std::max(largest_slots_, slots);
    if (spare_scans_ == 0 || scanned_.empty() || step < scanned_.back()) return;
    // Spaced out, so that a short run keeps most of its steady steps.
    const bool is_due = step >= 2 * scanned_.back() && slots == largest_slots_ &&
                        scanned_slots_ > 0 && slots > scanned_slots_ + scanned_slots_ / 20;
    if (is_due) {
      --spare_scans_;
      scanned_.push_back(step);
      keep_marks_of(step);
    }
    if (step == scanned_.back()) scanned_slots_ = std::max(scanned_slots_, slots);
  }

  void add(const store::Mark& mark) {
    if (!steps_.empty() && mark.step <= steps_.back()) write_or_keep(mark);
  }

  void finish(std::int64_t last_step) {
    if (steps_.empty() || last_step >= steps_.back()) return;
    for (const store::Mark& mark : kept_) {
      if (mark.step == last_step) journal_.write(mark);
    }
  }

 private:
  static constexpr std::size_t kMaxKept = 16'384;

  [[gnu::noinline]] void write_or_keep(const store::Mark& mark) {
    if (std::ranges::binary_search(steps_, mark.step)) {
      journal_.write(mark);
      return;
    }
    if (!kept_.empty() && kept_.front().step < mark.step - 1) {
      std::erase_if(kept_, [&mark](const store::Mark& old) { return old.step < mark.step - 1; });
    }
    if (kept_.size() < kMaxKept) kept_.push_back(mark);
  }

  Journal& journal_;
  int spare_scans_ = 0;
  std::int64_t largest_slots_ = 0;
  std::int64_t scanned_slots_ = 0;
  std::vector<std::int64_t> scanned_;
  std::int64_t first_step_;
  std::vector<std::int64_t> steps_;  ///< Those whose marks are written.
  std::vector<store::Mark> kept_;
};

}  // namespace stepscope::record
