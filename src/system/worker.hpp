// A background thread that repeats some work, and the one way to stop it.
//
// Its work may be a call that never returns, into a driver or a dead disk. Such a thread is left
// behind, so it reaches what its owner may destroy only through `Link::use`.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "base/threads.hpp"

namespace stepscope::system {

/// The size of the calling thread's stack, or 0 if it is not known.
std::size_t stack_bytes();

class Worker {
 public:
  /// What the thread has of its owner.
  class Link {
   public:
    /// Sleeps for `period`, or until it is woken. False once the thread should end.
    bool rest(std::chrono::nanoseconds period);

    /// Runs `action`, which must be quick, unless the thread was left behind. False if it was.
    template <class Action>
    bool use(Action action) {
      const std::scoped_lock lock(mutex_);
      if (!is_left_behind_) action();
      return !is_left_behind_;
    }

   private:
    friend class Worker;

    std::mutex mutex_;
    bool is_left_behind_ = false;
    std::atomic<bool> is_stopping_{false};
    Wakeup own_wakeup_;
    Wakeup* wakeup_ = &own_wakeup_;
    Wakeup ended_;
  };

  /// `wakeup`, if given, also ends a rest, and must never be freed. `body` must not throw.
  Worker(const char* name, std::function<void(Link&)> body, Wakeup* wakeup = nullptr);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker() { stop({}); }

  /// Asks the thread to end, and waits for it. False if it had to be left behind.
  bool stop(std::chrono::nanoseconds timeout);

 private:
  std::shared_ptr<Link> link_ = std::make_shared<Link>();
  ForkWatch fork_;
  std::thread thread_;
};

}  // namespace stepscope::system
