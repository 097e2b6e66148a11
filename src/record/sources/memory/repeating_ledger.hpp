// A ledger that reuses its result when a step's allocations repeat those of an earlier step.
//
// Addresses differ from step to step, so a step is remembered as a *pattern*: each event's kind and
// size, and which earlier event made the allocation that it touches. A later step is held back
// while it follows the pattern, which takes no lookup. If it does so to its end, from the same
// levels, it has the same report. The ledger then gets only the events that leave a trace: not
// those of allocations that began and ended within the step. If it departs, the ledger gets all.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "record/sources/memory/ledger.hpp"

namespace stepscope::memory {

class RepeatingLedger {
 public:
  explicit RepeatingLedger(std::function<void(const WindowReport&)> report);

  void apply(const Event& event) {
    if (mode_ != Mode::following || !follows(event)) apply_otherwise(event);
  }

  void report_provisional();
  /// A step that is held back has not gone above its pattern's peak.
  [[nodiscard]] bool is_at_new_high() const { return ledger_.is_at_new_high(); }
  [[nodiscard]] bool overflowed() const { return ledger_.overflowed(); }
  [[nodiscard]] std::uint64_t parameters_freed() const { return ledger_.parameters_freed(); }
  [[nodiscard]] bool knows_gradients() const { return ledger_.knows_gradients(); }
  /// How many steps got an earlier one's report.
  [[nodiscard]] std::int64_t repeats() const { return repeats_; }

 private:
  enum class Mode : std::uint8_t { plain, learning, following };
  /// What an event's subject is.
  enum class Subject : std::uint8_t {
    fresh,    ///< The address of a new allocation.
    same,     ///< That of the event `first`.
    older,    ///< That of an allocation from before the step, with the traits `older[first]`.
    unknown,  ///< An address that is no allocation's: `unknown[first]`, or any for a batch.
    step,     ///< A step's number, `first` above that at the start.
    fixed,    ///< `first` itself.
  };

  struct Expected {
    std::uint64_t value;
    std::uint32_t first;
    EventKind kind;
    Subject subject;
    bool is_transient = false;  ///< It is of an allocation that begins and ends within the step.
  };

  struct Pattern {
    Ledger::Start start{};
    std::vector<Expected> events;
    std::vector<Ledger::Traits> older;
    std::vector<std::uint64_t> unknown;
    std::vector<std::uint32_t> lasting;  ///< The events that are not transient.
    store::Memory report{};              ///< Its steps count from that at the start.
  };

  /// The last event of a pattern is a boundary, which takes the other way.
  bool follows(const Event& event) {
    const Expected& expected = pattern_.events[followed_];
    if (event.kind != expected.kind || event.value != expected.value) return false;
    // Without a branch, since allocations and frees take turns in no order that can be foreseen.
    subjects_[followed_] = event.subject;
    const bool fits = expected.subject <= Subject::same ? subjects_[expected.first] == event.subject
                                                        : fits_otherwise(expected, event);
    followed_ += fits ? 1 : 0;
    return fits;
  }

  bool fits_otherwise(const Expected& expected, const Event& event);
  void apply_otherwise(const Event& event);
  void begin_step();
  void hand_over();
  bool repeat(const Event& boundary);
  bool learn(const Event& event);
  bool learn_touch(const Event& event, Expected& expected);
  void complete_pattern();
  [[nodiscard]] Event followed_event(std::size_t index) const {
    return {pattern_.events[index].kind, subjects_[index], pattern_.events[index].value};
  }

  std::function<void(const WindowReport&)> report_;
  Ledger ledger_;
  Mode mode_ = Mode::plain;
  Pattern pattern_;
  bool has_pattern_ = false;
  bool is_repeating_ = false;  ///< The ledger's own report is then of too few events.
  bool has_report_ = false;
  std::int64_t first_step_ = 0;
  std::int64_t repeats_ = 0;
  std::uint64_t misses_ = 0;  ///< Steps since the last that repeated.

  // Of the step that is being followed.
  std::size_t followed_ = 0;
  std::vector<std::uint64_t> subjects_;
  std::vector<std::uint32_t> older_indices_;

  AddressMap first_events_;  ///< While learning: of the live allocations that were made or touched.
};

}  // namespace stepscope::memory
