#include "steps/live/job_watch.hpp"

#include <algorithm>
#include <mutex>

#include "steps/live/job_reader.hpp"

namespace stepscope::steps {
namespace {

using namespace std::chrono_literals;

constexpr auto kReadPeriod = 1s;
constexpr auto kLastReadTimeout = 2s;

/// Sums over different numbers of ranks make no rate together, so the later ones replace them.
void extend(std::optional<store::JobWindow>& sum, store::JobWindow next) {
  if (sum && sum->ranks == next.ranks) next.figures.add(sum->figures);
  sum = next;
}

}  // namespace

struct JobWatch::Shared {
  Wakeup wakeup;
  Wakeup done;
  std::atomic<bool> stopping{false};

  std::mutex mutex;
  std::optional<Host> host;  ///< Nothing once the thread is left behind.
  std::optional<store::JobWindow> whole;
  std::optional<store::JobWindow> recent;
  bool recent_was_taken = false;

  void add(store::JobWindow window) {
    const std::scoped_lock lock(mutex);
    if (!host || !host->write(window)) return;
    if (std::exchange(recent_was_taken, false)) recent.reset();
    extend(recent, window);
    extend(whole, window);
  }

  void run(JobReader reader) {
    for (bool is_last = false; !is_last;) {
      const auto begin = std::chrono::steady_clock::now();
      is_last = stopping;
      while (const auto window = reader.read(begin.time_since_epoch() / 1ns, is_last)) {
        add(*window);
        if (!is_last && !reader.has_backlog()) break;
      }
      // A large job is read less often, so that reading takes a fiftieth of a core at most.
      const auto reading = std::chrono::steady_clock::now() - begin;
      if (!is_last) wakeup.wait(std::max<std::chrono::nanoseconds>(kReadPeriod, 50 * reading));
    }
  }
};

JobWatch::JobWatch(const LogFile& own, int world_size, Host host)
    : shared_(std::make_shared<Shared>()) {
  shared_->host = std::move(host);
  thread_ = start_thread("stepscope-job", [shared = shared_, own, world_size] {
    try {
      shared->run(JobReader(own, world_size));
    } catch (const std::exception& error) {
      const std::scoped_lock lock(shared->mutex);
      if (shared->host)
        shared->host->warn(std::string("the job's live figures stopped: ") + error.what());
    }
    shared->done.ring();
  });
}

std::optional<store::JobWindow> JobWatch::take(bool whole_attempt) {
  if (fork_.forked()) return std::nullopt;
  const std::scoped_lock lock(shared_->mutex);
  shared_->recent_was_taken = true;
  return whole_attempt ? shared_->whole : shared_->recent;
}

void JobWatch::finish() {
  if (!thread_.joinable()) return;
  if (fork_.forked()) {  // The thread is gone, and its handle must not be joined or destroyed.
    [[maybe_unused]] const auto* abandoned = new std::thread(std::move(thread_));
    return;
  }
  shared_->stopping = true;
  shared_->wakeup.ring();
  if (shared_->done.wait(kLastReadTimeout)) return thread_.join();
  const std::scoped_lock lock(shared_->mutex);
  shared_->host.reset();
  thread_.detach();
}

}  // namespace stepscope::steps
