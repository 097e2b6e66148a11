#include "record/clock/step_times.hpp"

#include <algorithm>

namespace stepscope::record {
namespace {

/// A long phase is written in pieces, so that a reader of a live or killed run sees most of it.
constexpr std::int64_t kLongestUnwrittenSpanNs = 1'000'000'000;

}  // namespace

void StepTimes::credit_named(store::PhaseId phase, std::int64_t duration_ns) {
  (open_ ? step_.figures : tail_.figures).add(store::StepField::other_ns, duration_ns);
  std::vector<store::NamedTime>& named = open_ ? step_.named : tail_.named;
  auto time = std::ranges::find(named, phase, &store::NamedTime::phase);
  if (time == named.end()) time = named.insert(time, {phase, 0});
  time->ns += duration_ns;
}

void StepTimes::fold_trailing_phases() {
  const std::int64_t other_ns = step_.figures.or_zero(store::StepField::other_ns);
  const bool is_all_other = other_ns == store::duration_ns(step_.figures);
  if (!open_ || !has_step_ || step_.named.empty() || !is_all_other) return;
  open_ = false;
  tail_ = {0, step_.figures, std::move(step_.named)};
}

void StepTimes::extend_span(store::PhaseId phase, std::int64_t begin_ns, std::int64_t duration_ns) {
  if (duration_ns == 0) return;
  was_outside_ = true;
  if (phase != span_.phase || begin_ns != span_.begin_ns + span_.duration_ns) {
    flush_span();
    span_ = {phase, begin_ns, 0};
  }
  span_.duration_ns += duration_ns;
  if (span_.duration_ns >= kLongestUnwrittenSpanNs) flush_span();
}

void StepTimes::flush_span() {
  if (span_.duration_ns != 0) journal_.write(span_);
  span_ = {};
}

void StepTimes::flush() {
  flush_span();
  if (tail_.figures.empty()) return;
  tail_.number = last_step();
  totals_.add(tail_.figures);
  journal_.write(tail_);
  tail_ = {};
}

void StepTimes::open_step(std::int64_t begin_ns) {
  previous_tail_ns_ = tail_.figures.or_zero(store::StepField::other_ns);
  flush();
  step_ = {.begin_ns = begin_ns};
  open_ = true;
}

void StepTimes::close_step(store::StepOutcome outcome, std::optional<std::int64_t> number,
                           const store::StepFigures& counts, std::int64_t end_ns) {
  flush_span();
  step_.number = number.value_or(last_step() + 1);
  step_.outcome = outcome;
  step_.end_ns = end_ns;
  open_ = false;
  if (outcome != store::StepOutcome::unfinished) {
    step_.figures.add(counts);
    has_step_ = true;
    last_step_.store(step_.number, std::memory_order_relaxed);
  }
  totals_.add(step_.figures);
  journal_.write(step_);
}

void StepTimes::amend(std::int64_t number, const store::StepFigures& figures) {
  totals_.add(figures);
  journal_.write(store::Amendment{number, figures});
}

void StepTimes::amend_communication(std::int64_t number, const store::CommunicationTimes& times) {
  journal_.write(store::Collectives{number, times});
}

std::int64_t StepTimes::tail_shortfall_ns() const {
  return std::max<std::int64_t>(
      previous_tail_ns_ - tail_.figures.or_zero(store::StepField::other_ns), 0);
}

}  // namespace stepscope::record
