#include "system/worker.hpp"

#include <pthread.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace stepscope::system {

std::size_t stack_bytes() {
  // For the main thread, pthread_getattr_np would read a file.
  if (rlimit limit{};
      ::syscall(SYS_gettid) == ::getpid() && ::getrlimit(RLIMIT_STACK, &limit) == 0) {
    return limit.rlim_cur;
  }
  pthread_attr_t attributes;
  std::size_t bytes = 0;
  if (::pthread_getattr_np(::pthread_self(), &attributes) != 0) return 0;
  ::pthread_attr_getstacksize(&attributes, &bytes);
  ::pthread_attr_destroy(&attributes);
  return bytes;
}

bool Worker::Link::rest(std::chrono::nanoseconds period) {
  if (!is_stopping_) wakeup_->wait(period);
  return !is_stopping_;
}

Worker::Worker(const char* name, std::function<void(Link&)> body, Wakeup* wakeup) {
  if (wakeup != nullptr) link_->wakeup_ = wakeup;
  thread_ = start_thread(name, [link = link_, body = std::move(body)] {
    body(*link);
    link->ended_.ring();
  });
}

bool Worker::stop(std::chrono::nanoseconds timeout) {
  if (!thread_.joinable()) return true;
  if (fork_.forked()) {  // The thread is gone, and its handle must not be joined or destroyed.
    [[maybe_unused]] const auto* abandoned = new std::thread(std::move(thread_));
    return false;
  }
  link_->is_stopping_ = true;
  link_->wakeup_->ring();
  if (link_->ended_.wait(timeout)) {
    thread_.join();
    return true;
  }
  const std::scoped_lock lock(link_->mutex_);
  link_->is_left_behind_ = true;
  thread_.detach();
  return false;
}

}  // namespace stepscope::system
