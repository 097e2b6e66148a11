// Turns stretches of time into Step, Amendment and Span records. It knows which step is open and
// nothing of how that was found out: that is StepClock's job.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>

#include "record/clock/phases.hpp"
#include "record/journal.hpp"
#include "store/records.hpp"

namespace stepscope::record {

class StepTimes {
 public:
  StepTimes(Journal& journal, std::int64_t last_step) : journal_(journal), last_step_(last_step) {}

  /// Adds time to a phase. An inside phase goes to the open step, else to the last step's tail,
  /// else, before any step, to `startup`.
  [[gnu::always_inline]] void credit(store::PhaseId phase, std::int64_t begin_ns,
                                     std::int64_t duration_ns) {
    if (store::is_inside_step(phase) && (open_ || has_step_)) {
      (open_ ? step_.figures : tail_.figures).add(store::time_field(phase), duration_ns);
    } else if (is_named_step_phase(phase) && (open_ || has_step_)) {
      credit_named(phase, duration_ns);
    } else {
      extend_span(belongs_to_step(phase) ? store::id_of(Phase::startup) : phase, begin_ns,
                  duration_ns);
    }
  }

  void open_step(std::int64_t begin_ns);
  /// `number` is the framework's own count, if it has one.
  void close_step(store::StepOutcome outcome, std::optional<std::int64_t> number,
                  const store::StepFigures& counts, std::int64_t end_ns);
  /// For the end of training. If all that the open step has is named phases, they were the last
  /// step's closing work, and join its tail.
  void fold_trailing_phases();
  /// Adds to a step that is already closed.
  void amend(std::int64_t number, const store::StepFigures& figures);
  void amend_communication(std::int64_t number, const store::CommunicationTimes& times);
  /// Writes the tail and the span that are being gathered.
  void flush();
  void flush_span();

  /// How much shorter the current tail is than the one before it.
  [[nodiscard]] std::int64_t tail_shortfall_ns() const;
  /// Whether any time went to an outside phase since the last call.
  bool take_was_outside() { return std::exchange(was_outside_, false); }

  /// The sum of all that has been written for steps.
  [[nodiscard]] const store::StepFigures& totals() const { return totals_; }
  [[nodiscard]] bool is_open() const { return open_; }
  [[nodiscard]] bool has_step() const { return has_step_; }
  /// Safe from any thread.
  [[nodiscard]] std::int64_t last_step() const {
    return last_step_.load(std::memory_order_relaxed);
  }

 private:
  void credit_named(store::PhaseId phase, std::int64_t duration_ns);
  void extend_span(store::PhaseId phase, std::int64_t begin_ns, std::int64_t duration_ns);

  Journal& journal_;
  std::atomic<std::int64_t> last_step_;
  store::Step step_;
  store::Amendment tail_;
  store::StepFigures totals_;
  store::Span span_;
  std::int64_t previous_tail_ns_ = 0;
  bool open_ = false;
  bool has_step_ = false;
  bool was_outside_ = false;
};

}  // namespace stepscope::record
