// Follows the logs of every rank of one attempt, and adds up the steps that all of them have done.
//
// Logs reach the disk at different moments, so a window ends at the last step that every rank has
// settled. A rank that stays behind for long is left out until it catches up: one dead rank, or one
// slow mount, must not stop the figures of the rest.
#pragma once

#include <deque>
#include <map>

#include "steps/assembler.hpp"

namespace stepscope::steps {

class JobReader {
 public:
  /// `own` is the log of the rank that reads.
  JobReader(LogFile own, int world_size) : own_(std::move(own)), world_size_(world_size) {}

  /// The steps that have settled since the last window. `is_last` takes all the rest, and what lies
  /// in the rings.
  std::optional<store::JobWindow> read(std::int64_t now_ns, bool is_last);

  /// Whether the last `read` left records unread, to bound what is held.
  [[nodiscard]] bool has_backlog() const { return has_backlog_; }

 private:
  struct Rank : Assembler {
    using Assembler::Assembler;

    void on_step(const StepRow& row) override {
      if (row.is_complete()) rows.emplace_back(row.number, row.figures);
    }
    void read_on(std::int64_t after_step, std::size_t most_rows, bool is_last);
    [[nodiscard]] std::int64_t newest_or(std::int64_t none) const {
      return rows.empty() ? none : rows.back().first;
    }

    std::deque<std::pair<std::int64_t, Sums<StepField>>> rows;  ///< Those after the last window.
    bool is_left_out = false;
  };

  void find_ranks();

  LogFile own_;
  int world_size_;
  std::map<int, Rank> ranks_;
  std::int64_t last_step_ = INT64_MIN;
  std::optional<std::int64_t> waiting_since_ns_;
  bool has_backlog_ = false;
};

}  // namespace stepscope::steps
