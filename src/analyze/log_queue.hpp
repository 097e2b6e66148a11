// Gives the logs of a job in order, while other threads decode those that come next.
#pragma once

#include <cstdint>
#include <deque>
#include <future>
#include <span>

#include "store/process_log.hpp"

namespace stepscope::analyze {

class LogQueue {
 public:
  explicit LogQueue(std::span<const store::LogFile> files);

  /// Valid until the next call, of which there is one for each file. Throws Error if it is
  /// unreadable.
  store::ProcessLog& next();

 private:
  void read_ahead(store::ProcessLog spent);

  std::span<const store::LogFile> unread_;
  std::size_t threads_ = 0;
  std::deque<std::future<store::ProcessLog>> coming_;
  store::ProcessLog current_;
};

}  // namespace stepscope::analyze
