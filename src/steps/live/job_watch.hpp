// Rank 0's background thread that reads the other ranks' logs, and writes the job's figures into
// its own. Trackers get them from there, and a framework's log from `take`.
#pragma once

#include <functional>
#include <mutex>
#include <optional>

#include "steps/vocabulary.hpp"
#include "system/worker.hpp"

namespace stepscope::steps {

class JobWatch {
 public:
  /// What it needs of the process that it runs in. Neither is called once `finish` has returned.
  struct Host {
    /// Dates a window and writes it to the log. False if recording has ended.
    std::function<bool(store::JobWindow&)> write;
    std::function<void(const std::string&)> warn;
  };

  JobWatch(const LogFile& own, int world_size, Host host);
  JobWatch(const JobWatch&) = delete;
  JobWatch& operator=(const JobWatch&) = delete;
  ~JobWatch() { finish(); }

  /// The windows since the last call as one, or with `whole_attempt`, all of them. If there is no
  /// new one, the last again. It reads no file.
  std::optional<store::JobWindow> take(bool whole_attempt);

  /// Reads to the end of the logs and stops. A thread that the disk holds up is left behind.
  void finish();

 private:
  void add(store::JobWindow window);

  Host host_;
  std::mutex mutex_;
  std::optional<store::JobWindow> whole_;
  std::optional<store::JobWindow> recent_;
  bool recent_was_taken_ = false;
  ForkWatch fork_;
  system::Worker worker_;  // Declared last: its thread uses the rest.
};

}  // namespace stepscope::steps
