// Follows the logs of every rank of one attempt, and adds up the steps that all of them have done.
//
// Logs reach the disk at different moments, so a window ends at the last step that every rank has
// written. A rank that stays behind for long is left out until it catches up: one dead rank, or one
// slow mount, must not stop the figures of the rest.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>

#include "store/job_records.hpp"
#include "store/layout.hpp"
#include "store/record_reader.hpp"

namespace stepscope::record {

class JobReader {
 public:
  /// `own` is the log of the rank that reads.
  JobReader(store::LogFile own, int world_size) : own_(std::move(own)), world_size_(world_size) {}

  /// The steps that have settled since the last window. `is_last` also takes those whose tail is
  /// still to come, and what lies in the rings.
  std::optional<store::JobWindow> read(std::int64_t now_ns, bool is_last);

  /// Whether the last `read` left records unread, to bound what is held.
  [[nodiscard]] bool has_backlog() const { return has_backlog_; }

 private:
  struct Rank {
    store::RecordReader reader;
    std::deque<store::Step> steps{};  ///< Those after the last window.
    std::int64_t ranks_per_batch = 1;
    std::int64_t peak_bytes = 0;
    bool is_left_out = false;

    void add(const store::RawRecord& raw);
    void read_on(std::int64_t after_step, std::size_t most_held);
    /// The last step that it has whole, or `none`.
    [[nodiscard]] std::int64_t settled(bool is_last, std::int64_t none) const;
  };

  void find_ranks();

  store::LogFile own_;
  int world_size_;
  std::map<int, Rank> ranks_;
  std::int64_t last_step_ = INT64_MIN;
  std::optional<std::int64_t> waiting_since_ns_;
  bool has_backlog_ = false;
};

}  // namespace stepscope::record
