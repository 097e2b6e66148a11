#include "record/sources/memory/repeating_ledger.hpp"

#include <algorithm>
#include <bit>

namespace stepscope::memory {
namespace {

/// Learning costs more than a plain step, so a job whose steps all differ tries only this often.
constexpr std::uint64_t kMostStepsBetweenLessons = 64;

bool ends_step(const Event& event) {
  return event.kind == EventKind::boundary &&
         static_cast<store::MemoryWindow>(event.value) == store::MemoryWindow::step;
}

}  // namespace

RepeatingLedger::RepeatingLedger(std::function<void(const WindowReport&)> report)
    : report_(std::move(report)), ledger_([this](const WindowReport& own) {
        if (is_repeating_) return;
        if (mode_ == Mode::learning && own.memory.window == store::MemoryWindow::step) {
          pattern_.report = own.memory;
          has_report_ = true;
        }
        report_(own);
      }) {}

void RepeatingLedger::report_provisional() {
  hand_over();
  ledger_.report_provisional();
}

bool RepeatingLedger::fits_otherwise(const Expected& expected, const Event& event) {
  if (event.kind == EventKind::boundary) return false;
  if (expected.subject == Subject::fixed) return event.subject == expected.first;
  if (expected.subject == Subject::step) {
    return static_cast<std::int64_t>(event.subject) == first_step_ + expected.first;
  }
  const std::optional<Ledger::Found> found = ledger_.find(event.subject);
  if (expected.subject == Subject::unknown) {
    if (found) return false;
    if (event.subject == pattern_.unknown[expected.first]) return true;
    // A worker's batch lies somewhere new each time. The ledger has not seen what this step made.
    const auto made = subjects_.begin() + static_cast<std::ptrdiff_t>(followed_);
    return event.kind == EventKind::claim_batch &&
           std::find(subjects_.begin(), made, event.subject) == made;
  }
  if (!found || found->traits != pattern_.older[expected.first]) return false;
  older_indices_.push_back(found->index);
  return true;
}

void RepeatingLedger::apply_otherwise(const Event& event) {
  if (mode_ == Mode::following && ends_step(event) && repeat(event)) return begin_step();
  hand_over();
  if (mode_ == Mode::learning && !learn(event)) mode_ = Mode::plain;
  ledger_.apply(event);
  if (event.kind == EventKind::restart || event.kind == EventKind::leave_host) has_pattern_ = false;
  if (!ends_step(event)) return;
  if (mode_ == Mode::learning) complete_pattern();
  ++misses_;
  begin_step();
}

// One odd step, such as one that logs, does not cost the pattern.
void RepeatingLedger::begin_step() {
  mode_ = Mode::plain;
  const std::optional<Ledger::Start> start = ledger_.plain_start();
  if (!start) return;
  first_step_ = ledger_.step();
  const bool is_lesson_due = misses_ % kMostStepsBetweenLessons == 0 ||
                             (misses_ < kMostStepsBetweenLessons && std::has_single_bit(misses_));
  if (misses_ > 2 && is_lesson_due) {
    mode_ = Mode::learning;
    has_pattern_ = has_report_ = false;
    pattern_.start = *start;
    pattern_.events.clear();
    pattern_.older.clear();
    pattern_.unknown.clear();
    first_events_ = {};
  } else if (has_pattern_ && pattern_.start == *start) {
    mode_ = Mode::following;
    followed_ = 0;
    older_indices_.clear();
  }
}

/// Gives the ledger the events that were held back.
void RepeatingLedger::hand_over() {
  if (mode_ != Mode::following) return;
  mode_ = Mode::plain;
  for (std::size_t i = 0; i < followed_; ++i) ledger_.apply(followed_event(i));
}

bool RepeatingLedger::repeat(const Event& boundary) {
  if (followed_ + 1 != pattern_.events.size()) return false;
  // Where the pattern touched two older allocations, this step may have touched one twice.
  std::ranges::sort(older_indices_);
  if (std::ranges::adjacent_find(older_indices_) != older_indices_.end()) return false;
  is_repeating_ = true;
  for (const std::uint32_t index : pattern_.lasting) {
    Event event = followed_event(index);
    if (event.kind == EventKind::gradients_named) event.subject = 1;
    ledger_.apply(event);
  }
  ledger_.apply(boundary);
  is_repeating_ = false;
  WindowReport report{pattern_.report, {}, {}};
  report.memory.step = static_cast<std::int64_t>(boundary.subject);
  report.memory.peak_step += first_step_;
  report_(report);
  ++repeats_;
  misses_ = 0;
  return true;
}

/// Called before the ledger has the event. False for one that no pattern can have.
bool RepeatingLedger::learn(const Event& event) {
  const auto index = static_cast<std::uint32_t>(pattern_.events.size());
  if (index + 1 >= Ledger::kMaxWindowChanges) return false;
  Expected expected{event.value, index, event.kind, Subject::fresh};
  switch (event.kind) {
    case EventKind::allocate:
    case EventKind::allocate_with_grad:
      if (event.subject == 0 || ledger_.find(event.subject)) return false;
      first_events_.put(event.subject, index);
      break;
    case EventKind::free:
    case EventKind::categorize:
    case EventKind::claim_batch:
    case EventKind::existing:
      if (!learn_touch(event, expected)) return false;
      break;
    case EventKind::phase: {
      const std::int64_t later = static_cast<std::int64_t>(event.subject) - first_step_;
      if (later < 0 || later > 2) return false;
      expected = {event.value, static_cast<std::uint32_t>(later), event.kind, Subject::step};
      break;
    }
    case EventKind::force:
    case EventKind::gradients_named:
    case EventKind::gradients_unnamed:
      expected = {event.value, event.subject != 0 ? 1U : 0U, event.kind, Subject::fixed};
      break;
    default:
      if (!ends_step(event)) return false;
      expected.subject = Subject::fixed;
  }
  pattern_.events.push_back(expected);
  return true;
}

bool RepeatingLedger::learn_touch(const Event& event, Expected& expected) {
  const bool frees = event.kind == EventKind::free;
  const bool registers = event.kind == EventKind::existing;
  const std::optional<Ledger::Found> found = ledger_.find(event.subject);
  if (!found) {
    expected.subject = Subject::unknown;
    expected.first = static_cast<std::uint32_t>(pattern_.unknown.size());
    pattern_.unknown.push_back(event.subject);
    return !frees && !registers;
  }
  // These would make the ledger add an allocation, or correct what it has not seen.
  const auto bytes = static_cast<std::uint64_t>(found->traits.bytes);
  if (registers && event.value >> kCategoryBits > bytes) return false;
  if (frees && pattern_.start.on_device && event.value != bytes) return false;

  const std::uint32_t first = first_events_.find(event.subject);
  if (first == AddressMap::kAbsent) {
    first_events_.put(event.subject, expected.first);
    expected.subject = Subject::older;
    expected.first = static_cast<std::uint32_t>(pattern_.older.size());
    pattern_.older.push_back(found->traits);
  } else {
    expected.subject = Subject::same;
    expected.first = first;
    // The ledger must hear of a parameter's end, unless it was gathered for a moment.
    Expected& birth = pattern_.events[first];
    if (registers && category_in(event.value) == Category::parameters) return false;
    birth.is_transient = frees && birth.subject == Subject::fresh;
  }
  if (frees) first_events_.remove(event.subject);
  return true;
}

void RepeatingLedger::complete_pattern() {
  has_pattern_ = has_report_;
  first_events_ = {};
  pattern_.report.peak_step -= first_step_;
  pattern_.lasting.clear();
  for (std::uint32_t i = 0; i + 1 < pattern_.events.size(); ++i) {
    const Expected& expected = pattern_.events[i];
    if (expected.subject > Subject::same || !pattern_.events[expected.first].is_transient) {
      pattern_.lasting.push_back(i);
    }
  }
  subjects_.resize(pattern_.events.size());
}

}  // namespace stepscope::memory
