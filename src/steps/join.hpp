// Joins the logs of one attempt's ranks: their steps by number, and their clocks.
#pragma once

#include <deque>
#include <functional>
#include <span>

#include "steps/assembler.hpp"

namespace stepscope::steps {

/// The log of one rank, as `join_ranks` reads it.
class RankLog : public Assembler {
 public:
  using Assembler::Assembler;

 protected:
  /// Takes the place of `on_step`. Different ranks may be read on different threads.
  virtual void on_rank_step(const StepRow& /*row*/) {}

 private:
  friend class RankGroup;

  /// Where a step stands in its attempt. A counter that goes back begins a new pass.
  struct Place {
    std::int64_t pass = 0;
    std::int64_t number = INT64_MIN;
    auto operator<=>(const Place&) const = default;
  };

  void on_step(const StepRow& row) final;

  Place place_;
  class RankGroup* group_ = nullptr;
  std::deque<std::pair<Place, StepRow>> ahead_;  ///< Rows beyond the stretch that is being joined.
};

/// Reads the logs to their ends, and calls `visit` with each completed step, in order, added up
/// over the ranks that recorded it. It holds a bounded stretch of steps and few open files.
void join_ranks(std::span<RankLog* const> ranks, const std::function<void(const StepRow&)>& visit);

/// Sets the logs of one attempt to the wall clock of the first. Ranks complete each step together,
/// so a steady difference between two hosts is their clocks'. Durations do not depend on this: it
/// matters only for which rank stopped first, and for how long nothing has moved.
void align_clock(ProcessLog& log, const ProcessLog& first);

}  // namespace stepscope::steps
