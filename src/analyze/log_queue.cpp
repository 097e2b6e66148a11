#include "analyze/log_queue.hpp"

#include <algorithm>
#include <thread>

namespace stepscope::analyze {
namespace {

/// How much of the files is held at once. Decoded, they take up to three times that.
constexpr std::uintmax_t kMostBytesAhead = std::uintmax_t{32} << 20;
/// Less is decoded sooner than a thread starts.
constexpr std::uintmax_t kLeastBytesForThread = std::uintmax_t{64} << 10;
/// The one thread that adds them up keeps pace with no more.
constexpr std::uintmax_t kMostThreads = 4;

}  // namespace

LogQueue::LogQueue(std::span<const store::LogFile> files) : unread_(files) {
  std::uintmax_t largest = 0;
  for (const store::LogFile& file : files) {
    std::error_code error;
    const std::uintmax_t bytes = std::filesystem::file_size(file.path, error);
    if (!error) largest = std::max(largest, bytes);
  }
  if (files.size() < 2 || largest < kLeastBytesForThread) return;
  threads_ = std::min({kMostBytesAhead / largest, kMostThreads,
                       std::uintmax_t{std::thread::hardware_concurrency()} + 1});
  for (std::size_t i = 0; i < threads_; ++i) read_ahead({});
}

void LogQueue::read_ahead(store::ProcessLog spent) {
  if (unread_.empty()) return;
  // With both policies, a thread that cannot be started leaves the work to `get`.
  const auto policy =
      threads_ > 0 ? std::launch::async | std::launch::deferred : std::launch::deferred;
  coming_.push_back(std::async(policy, store::read_process_log, unread_.front(), std::move(spent)));
  unread_ = unread_.subspan(1);
}

store::ProcessLog& LogQueue::next() {
  read_ahead(std::move(current_));
  current_ = coming_.front().get();
  coming_.pop_front();
  return current_;
}

}  // namespace stepscope::analyze
