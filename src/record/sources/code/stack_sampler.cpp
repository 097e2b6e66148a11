#include "record/sources/code/stack_sampler.hpp"

#include <condition_variable>
#include <random>

#include "record/sources/code/collection_times.hpp"
#include "record/sources/device/wait_tap.hpp"
#include "system/thread_state.hpp"

namespace stepscope::record {

using namespace std::chrono_literals;
using std::chrono::steady_clock;
using store::Activity;

/// The thread may outlive the recorder, if the interpreter's lock never comes.
struct StackSampler::Shared {
  Shared(Recorder& owner, std::shared_ptr<Interpreter> source)
      : recorder(owner), interpreter(std::move(source)), table(owner.journal()) {}

  void run(system::Worker::Link& link, std::chrono::nanoseconds period);
  void sample(system::Worker::Link& link);
  void answer();

  Recorder& recorder;  ///< Only inside `Link::use`.
  const std::shared_ptr<Interpreter> interpreter;
  StackTable table;
  steady_clock::time_point sampled_at = steady_clock::now();
  Wakeup wakeup;

  std::mutex mutex;
  std::condition_variable answered;
  bool is_stopped = false;
  std::optional<pthread_t> asker;
  std::vector<Frame> askers_frames;
};

void StackSampler::Shared::run(system::Worker::Link& link, std::chrono::nanoseconds period) {
  // Steps are periodic too, so even spacing could always land on the same line.
  std::minstd_rand random(static_cast<unsigned>(sampled_at.time_since_epoch().count()));
  std::uniform_real_distribution<double> spacing(0.7, 1.3);
  const steady_clock::time_point grown_up = sampled_at + kYouth;
  const auto next = [&] {
    const double factor = spacing(random) * (sampled_at < grown_up ? 1 : 2.5);
    return sampled_at + std::chrono::duration_cast<std::chrono::nanoseconds>(period * factor);
  };
  for (auto due = next();
       link.rest(std::max<std::chrono::nanoseconds>(due - steady_clock::now(), {}));) {
    answer();
    if (steady_clock::now() < due) continue;
    sample(link);
    due = next();
  }
}

void StackSampler::Shared::sample(system::Worker::Link& link) {
  // Python makes the holder of its lock give it up after 5 ms. An operator gives it up at once.
  constexpr auto kHeldAgainstUs = 4ms;
  pthread_t thread{};
  if (!link.use([&] { thread = recorder.hooks().training_thread(); })) return;
  const bool waits_for_device = DeviceWaitTap::is_waiting();
  const bool is_collecting = CollectionTimes::is_collecting();
  const bool is_blocked = system::is_blocked(interpreter->kernel_id_of(thread));
  store::StackSample sample;
  const steady_clock::time_point asked_at = steady_clock::now();
  const steady_clock::time_point before = sampled_at;
  const std::vector<Frame> frames = interpreter->read(thread, [&] {
    sampled_at = steady_clock::now();
    link.use([&] {
      const store::LivePosition& position = recorder.journal().position();
      sample.step = position.step.load(std::memory_order_relaxed);
      sample.phase = static_cast<store::PhaseId>(position.phase.load(std::memory_order_relaxed));
    });
  });
  sampled_at = std::max(sampled_at, asked_at);
  if (frames.empty()) return;
  sample.milliseconds = static_cast<std::uint32_t>((sampled_at - before + 500us) / 1ms);
  if (is_collecting) {
    sample.activity = Activity::collection;
  } else if (waits_for_device) {
    sample.activity = Activity::device_wait;
  } else if (is_blocked) {
    sample.activity = Activity::blocked;
  } else if (sampled_at - asked_at > kHeldAgainstUs) {
    sample.activity = Activity::python;
  }
  link.use([&] {
    const std::scoped_lock lock(mutex);
    if (is_stopped) return;
    sample.node = table.node_of(frames);
    recorder.journal().write(sample);
  });
}

void StackSampler::Shared::answer() {
  std::unique_lock lock(mutex);
  const std::optional<pthread_t> thread = asker;
  if (!thread) return;
  lock.unlock();
  std::vector<Frame> frames = interpreter->read(*thread, [] {});
  lock.lock();
  if (asker != thread) return;
  askers_frames = std::move(frames);
  asker.reset();
  answered.notify_all();
}

StackSampler::StackSampler(Recorder& recorder, std::shared_ptr<Interpreter> interpreter,
                           std::chrono::nanoseconds period)
    : shared_(std::make_shared<Shared>(recorder, std::move(interpreter))),
      worker_(
          "stepscope-stack",
          [shared = shared_, period](system::Worker::Link& link) {
            shared->interpreter->attach_thread();
            try {
              shared->run(link, period);
            } catch (const std::exception& error) {
              link.use([&] { shared->recorder.journal().write_gap("hotspots", error.what()); });
            }
            shared->interpreter->detach_thread();
          },
          &shared_->wakeup) {}

std::vector<Frame> StackSampler::frames_of_this_thread() {
  if (shared_->interpreter->is_locked_here()) {
    return shared_->interpreter->read(::pthread_self(), [] {});
  }
  std::unique_lock lock(shared_->mutex);
  if (shared_->is_stopped || shared_->asker) return {};
  shared_->asker = ::pthread_self();
  shared_->wakeup.ring();
  shared_->answered.wait_for(lock, 20ms, [this] { return !shared_->asker; });
  shared_->asker.reset();
  return std::exchange(shared_->askers_frames, {});
}

void StackSampler::stop() {
  const std::scoped_lock lock(shared_->mutex);
  shared_->is_stopped = true;
}

void StackSampler::finish() { worker_.stop(1s); }

}  // namespace stepscope::record
