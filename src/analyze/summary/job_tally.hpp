// Adds up the job's steps, as they come from the join of its ranks.
#pragma once

#include <deque>

#include "analyze/downsampled.hpp"
#include "analyze/statistics.hpp"
#include "analyze/summary/stall_filter.hpp"
#include "analyze/summary/summary.hpp"

namespace stepscope::analyze {

/// A set of step numbers, held as ranges.
class StepNumbers {
 public:
  /// Adds a range, and returns how many of its numbers were there before.
  double add(std::int64_t first, std::int64_t last);

 private:
  std::map<std::int64_t, std::int64_t> ranges_;  ///< The last number of each, by its first.
};

class JobTally {
 public:
  JobTally(Summary& summary, const StepVisitor& visit) : summary_(summary), visit_(visit) {}

  void add(const StepRow& step, AttemptSummary& attempt);
  /// Returns the times of the attempt's steps.
  Quantiles end_attempt();
  void finish();

 private:
  void add_judged(const StepRow& step, bool is_steady);
  void add_steady(const StepRow& step, double excess_s);

  static constexpr std::size_t kMostParts = 4096;

  Summary& summary_;
  const StepVisitor& visit_;
  StepNumbers done_;
  Quantiles seconds_;
  Downsampled<StepRow, &StepRow::add_steps> steady_{kMostParts};
  std::deque<StepRow> latest_;
  Waiting steady_waiting_;      ///< With the stalls.
  steps::SteadyFilter filter_;  ///< These four are of the attempt.
  StallFilter stalls_;
  Quantiles attempt_seconds_;
  Downsampled<Stretch> history_{kMostParts};
};

}  // namespace stepscope::analyze
