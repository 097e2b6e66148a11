#include <dlfcn.h>

#include "analyze/findings.hpp"
#include "record/recorder.hpp"
#include "store/process_log.hpp"
#include "support.hpp"

namespace stepscope::test {
namespace {

using store::DeviceField;

constexpr std::int64_t kGiB = std::int64_t{1} << 30;

/// A device's queue, on the injected clock.
struct FakeQueue {
  std::int64_t busy_until_ns = 0;
  std::vector<std::int64_t> done_ns;  ///< By slot.
  bool is_capturing = false;
  int waits = 0;

  [[nodiscard]] std::int64_t end_ns() const {
    return std::max(busy_until_ns, record::monotonic_ns());
  }
  void add(double seconds) { busy_until_ns = end_ns() + std::llround(seconds * 1e9); }
};

class FakeEvents : public record::DeviceEvents {
 public:
  explicit FakeEvents(FakeQueue& queue) : queue_(queue) {}

  bool record(std::uint32_t slot) override {
    if (queue_.is_capturing) return false;
    if (slot == queue_.done_ns.size()) queue_.done_ns.push_back(0);
    queue_.done_ns.at(slot) = queue_.end_ns();
    return true;
  }
  std::optional<std::int64_t> elapsed_ns(std::uint32_t from, std::uint32_t to) override {
    EXPECT_FALSE(queue_.is_capturing);
    if (queue_.done_ns[to] > record::monotonic_ns()) return std::nullopt;
    return queue_.done_ns[to] - queue_.done_ns[from];
  }
  void wait_for(std::uint32_t slot) override {
    ++queue_.waits;
    record::injected_time_ns = std::max(queue_.done_ns[slot], record::monotonic_ns());
  }

 private:
  FakeQueue& queue_;
};

class OnDevice : public InDirectory {
 protected:
  OnDevice() {
    recorder.journal().write(store::Device{"Fake", "", 80 * kGiB});
    recorder.journal().write(store::to_note(store::MemoryNote{"cuda:0", "allocator"}));
    recorder.leave_host_memory();
  }

  analyze::Summary close(Status status = Status::finished, const std::string& reason = {}) {
    steps.finish_device_clock(status == Status::finished);
    recorder.close(status, reason);
    return summary();
  }

  static void* fake_symbol(const char* library, const char* name) {
    return ::dlsym(::dlopen((fs::path(FAKES_DIRECTORY) / library).c_str(), RTLD_LAZY), name);
  }

  static bool says(const std::string& text, std::string_view part) {
    return text.find(part) != std::string::npos;
  }

  FakeQueue queue;
  record::Recorder recorder{directory, {}};
  record::StepClock& steps = recorder.steps();
};

class DeviceTimes : public OnDevice {
 protected:
  DeviceTimes() { steps.start_device_clock(std::make_unique<FakeEvents>(queue)); }

  void fetch(double seconds) {
    steps.fetch_begin(false);
    pass(seconds);
    steps.fetch_end(false);
  }

  void forward(bool trains = true) {
    steps.forward_begin(trains, trains);
    queue.add(0.025);
    pass(0.0004);
    steps.forward_end();
  }

  /// Queues 80 ms in 1 ms.
  void step(double fetch_s) {
    fetch(fetch_s);
    forward();
    steps.backward_begin();
    queue.add(0.05);
    pass(0.0004);
    steps.backward_end();
    steps.optimizer_begin();
    queue.add(0.005);
    pass(0.0002);
    steps.optimizer_end(false);
  }

  void catch_up() { record::injected_time_ns = queue.end_ns(); }
};

TEST_F(DeviceTimes, QueuedWorkCountsInItsPhaseAndHidesTheLoading) {
  for (int i = 0; i < 10; ++i) step(0.002);
  EXPECT_EQ(queue.waits, 0);
  const analyze::Summary run = close();
  const analyze::DeviceTime time = run.devices.time.value_or(analyze::DeviceTime{});
  EXPECT_NEAR(time.of(Phase::forward), 0.25, 1e-9);
  EXPECT_NEAR(time.of(Phase::backward), 0.5, 1e-9);
  EXPECT_NEAR(time.of(Phase::optimizer), 0.05, 1e-9);
  EXPECT_NEAR(time.idle_s, 0.002, 1e-9);  // Only for the first batch.
  EXPECT_NEAR(phase_s(run, "data"), 0.02, 1e-9);
  EXPECT_FALSE(analyze::data_bound(run));
  EXPECT_FALSE(has_gap(run, "time.device_phases_s"));
}

TEST_F(DeviceTimes, ALoaderSlowerThanTheQueueLeavesTheDeviceIdle) {
  for (int i = 0; i < 10; ++i) step(0.199);
  const analyze::Summary run = close();
  EXPECT_NEAR(run.devices.time.value_or(analyze::DeviceTime{}).idle_s, 0.199 + 9 * 0.12, 1e-9);
  const analyze::Finding finding = analyze::data_bound(run).value_or(analyze::Finding{});
  EXPECT_PRED2(says, finding.message, "In a step of 200 ms, the device sits idle for 120 ms");
  EXPECT_NEAR(finding.cost_s.value_or(0), 1.2, 1e-9);
}

TEST_F(DeviceTimes, WorkThatALoaderQueuesIsNotIdleTime) {
  for (int i = 0; i < 10; ++i) {
    steps.fetch_begin(false);
    queue.add(0.1);
    steps.fetch_end(false);
    step(0);
  }
  const analyze::Summary run = close();
  const analyze::DeviceTime time = run.devices.time.value_or(analyze::DeviceTime{});
  EXPECT_NEAR(time.of(Phase::data), 1, 1e-9);
  EXPECT_EQ(time.idle_s, 0);
  EXPECT_FALSE(analyze::data_bound(run));
}

TEST_F(DeviceTimes, WaitingForTheLossIsBusyAndWhatFollowsIsIdle) {
  for (int i = 0; i < 3; ++i) {
    step(0);
    catch_up();
    pass(0.03);
  }
  const analyze::DeviceTime time = close().devices.time.value_or(analyze::DeviceTime{});
  EXPECT_NEAR(time.of(Phase::other), 2 * 0.03, 1e-9);
  EXPECT_NEAR(time.idle_s, 2 * 0.03, 1e-9);
}

TEST_F(DeviceTimes, AStepWhosePassesAreNotSeenIsNotCalledIdle) {
  for (int i = 0; i < 3; ++i) {
    steps.begin_step();
    queue.add(0.08);
    catch_up();
    steps.end_step(100 + i);
  }
  const analyze::DeviceTime time = close().devices.time.value_or(analyze::DeviceTime{});
  EXPECT_NEAR(time.of(Phase::other), 0.24, 1e-9);
  EXPECT_EQ(time.idle_s, 0);
}

TEST_F(DeviceTimes, AnEvaluationWithItsFetchesAndACheckpointAreLeftOut) {
  step(0);
  catch_up();
  for (int i = 0; i < 3000; ++i) {
    fetch(0.05);
    forward(/*trains=*/false);
  }
  recorder.push_phase("checkpoint");
  pass(5);
  recorder.pop_phase(false);
  step(0.01);
  const analyze::DeviceTime time = close().devices.time.value_or(analyze::DeviceTime{});
  EXPECT_NEAR(time.total_s(), 2 * 0.08 + 0.01, 1e-9);
  EXPECT_NEAR(time.idle_s, 0.01, 1e-9);
  EXPECT_LT(queue.done_ns.size(), 200);
}

TEST_F(DeviceTimes, ADeviceClockThatRunsFastDoesNotHideIdleTime) {
  for (int i = 0; i < 1000; ++i) {
    step(0.199);
    // Every earlier event moves back, as if 100 parts in a million more had passed since.
    for (std::int64_t& ns : queue.done_ns) ns -= 20'000;
  }
  EXPECT_NEAR(close().devices.time.value_or(analyze::DeviceTime{}).idle_s, 120, 0.2);
}

TEST_F(DeviceTimes, AStepThatMetACaptureHasNoneAndTheGapSaysSo) {
  for (int i = 0; i < 5; ++i) {
    queue.is_capturing = i == 2;
    step(0);
    catch_up();
  }
  const analyze::Summary run = close();
  // The step before it lacks the end of its tail.
  EXPECT_NEAR(run.devices.time.value_or(analyze::DeviceTime{}).total_s(), 3 * 0.08, 1e-9);
  EXPECT_TRUE(has_gap(run, "time.device_phases_s"));
}

TEST_F(DeviceTimes, ADeviceThatNeverAnswersFillsNoBufferAndHoldsUpNoFailedRun) {
  queue.add(1e6);
  for (int i = 0; i < 2000; ++i) step(0);
  const analyze::Summary run = close(Status::failed, "RuntimeError: the device is lost");
  EXPECT_EQ(queue.done_ns.size(), record::DeviceClock::kMaxEvents);
  EXPECT_EQ(queue.waits, 0);
  EXPECT_FALSE(run.devices.time);
  EXPECT_TRUE(has_gap(run, "time.device_phases_s"));
}

class DeviceMemory : public OnDevice {
 protected:
  static constexpr const char* kLibrary = "libfake_c10_cuda.so";

  void attach() {
    ASSERT_TRUE(recorder.attach_cuda_tap(1, kLibrary));
    change(99, 512);
    change(99, -512);
    recorder.restart_ledger();
  }

  void change(std::uintptr_t address, std::int64_t bytes) {
    allocated += bytes;
    reserved = std::max(reserved, allocated);
    report_usage(address, bytes, allocated, reserved, 1);
  }

  void seed(std::uint64_t address, std::uint64_t bytes, Category category) {
    recorder.memory_events().push(
        {memory::EventKind::seed, address, memory::with_category(bytes, category)});
  }

  template <class Body>
  void in_forward(Body body) {
    steps.begin_step();
    steps.push(store::id_of(Phase::forward));
    body();
    steps.pop();
    steps.end_step();
  }

  static store::BytesByCategory at_peak(const analyze::Summary& run) {
    return run.memory.peak.value_or(analyze::Peak{}).by_category;
  }

  using Usage = void(std::uintptr_t, std::int64_t, std::int64_t, std::int64_t, std::int8_t);
  using Refusal = void(std::int64_t, std::int64_t, std::int64_t, std::int8_t);
  Usage* report_usage = reinterpret_cast<Usage*>(fake_symbol(kLibrary, "report_usage"));
  Refusal* report_refusal = reinterpret_cast<Refusal*>(fake_symbol(kLibrary, "report_refusal"));
  std::int64_t allocated = 0;
  std::int64_t reserved = 0;
};

TEST_F(DeviceMemory, TheTotalIsTheAllocatorsWithOlderBlocksAndRoundingAsOther) {
  change(1, 1024);
  change(2, 4096);
  change(3, 512);
  attach();
  seed(1, 1000, Category::parameters);
  seed(7, 1 << 20, Category::optimizer);  // Larger than all that is unseen: not the allocator's.
  change(2, -4096);
  in_forward([&] {
    change(4, 2048);
    seed(4, 2000, Category::optimizer);
    change(5, 8192);
    report_usage(6, kGiB, kGiB, kGiB, 0);  // Another device's.
    change(5, -8192);
    change(1, -1024);
  });
  const analyze::Summary run = close();
  EXPECT_EQ(at_peak(run), (store::BytesByCategory{1000, 0, 2000, 8192, 0, 24 + 512 + 48}));
  EXPECT_EQ(store::total(run.ranks[0].state.at.memory.value_or(store::BytesByCategory{})), 2560);
  EXPECT_EQ(run.memory.max[store::index_of(Category::other)], 24 + 4096 + 512);
  EXPECT_EQ(run.devices.reserved_bytes, reserved);
  EXPECT_EQ(run.memory.limit_bytes, 80 * kGiB);
}

TEST_F(DeviceMemory, WhatTheAllocatorDidNotReportIsMadeGood) {
  attach();
  in_forward([&] {
    allocated += 4096;
    change(1, 512);
  });
  EXPECT_EQ(at_peak(close()), (store::BytesByCategory{0, 0, 0, 512, 0, 4096}));
}

TEST_F(DeviceMemory, AWorkspaceFromTheFirstPassIsOtherAndItsOutputIsNot) {
  attach();
  in_forward([&] {
    change(1, 8192);
    change(2, 512);
  });
  in_forward([&] {
    change(3, 1024);
    change(2, -512);
  });
  EXPECT_EQ(at_peak(close()), (store::BytesByCategory{0, 0, 0, 1536, 0, 8192}));
}

TEST_F(DeviceMemory, TheProfilerStillHearsAndTheTapComesOff) {
  const auto calls = reinterpret_cast<std::int64_t (*)()>(fake_symbol(kLibrary, "profiler_calls"));
  const std::int64_t before = calls();
  attach();
  EXPECT_EQ(memory::CudaTap::attach(1, recorder.memory_events(), kLibrary), nullptr);
  recorder.detach_tap();
  const std::uint64_t events = recorder.memory_events().pushed();
  change(1, 512);
  EXPECT_EQ(recorder.memory_events().pushed(), events);
  EXPECT_EQ(calls() - before, 3);
}

TEST_F(DeviceMemory, ACacheThatFillsTheDeviceIsFragmentation) {
  attach();
  in_forward([&] { change(1, 50 * kGiB); });
  reserved = 78 * kGiB;
  change(2, 512);
  const analyze::Summary run = close();
  const analyze::Finding finding = analyze::fragmentation(run).value_or(analyze::Finding{});
  EXPECT_EQ(finding.cost_bytes, 28 * kGiB - 512);
  EXPECT_PRED2(says, finding.next_step, "expandable_segments");
}

TEST_F(DeviceMemory, ACacheWithRoomAroundItIsHealthy) {
  attach();
  reserved = 40 * kGiB;
  in_forward([&] { change(1, 10 * kGiB); });
  EXPECT_FALSE(analyze::fragmentation(close()));
}

TEST_F(DeviceMemory, ARefusalWithRoomInTheCacheIsBlamedOnFragmentation) {
  attach();
  steps.push(store::id_of(Phase::forward));
  change(1, 60 * kGiB);
  report_refusal(4 * kGiB, allocated, 78 * kGiB, 1);
  const analyze::Summary run = close(Status::failed, "OutOfMemoryError: CUDA out of memory.");
  EXPECT_PRED2(says, run.findings.at(0).message,
               "asked for 4.00 GiB more, with 60.0 GiB allocated and 18.0 GiB cached on a device "
               "of 80.0 GiB");
  EXPECT_PRED2(says, run.findings.at(0).next_step, "expandable_segments");
  EXPECT_EQ(analyze::fragmentation(run).value_or(analyze::Finding{}).cost_bytes, 18 * kGiB);
}

TEST_F(DeviceMemory, ARefusalOnAFullDeviceIsNot) {
  attach();
  steps.push(store::id_of(Phase::forward));
  change(1, 77 * kGiB);
  report_refusal(4 * kGiB, allocated, 78 * kGiB, 1);
  const analyze::Summary run = close(Status::failed, "OutOfMemoryError: CUDA out of memory.");
  EXPECT_PRED2(says, run.findings.at(0).next_step, "smaller micro-batches");
  EXPECT_FALSE(analyze::fragmentation(run));
}

TEST_F(DeviceMemory, ALeakIsCountedDownToTheDevicesLimit) {
  attach();
  for (std::uintptr_t step = 1; step <= 30; ++step) in_forward([&] { change(step, kGiB); });
  EXPECT_PRED2(says, analyze::memory_growth(close()).value_or(analyze::Finding{}).message,
               "reaches the limit in 50 more steps");
}

TEST_F(DeviceMemory, LogitsAreKnownThoughTheirSizeIsRounded) {
  store::Traits traits;
  traits.figures.add(store::Trait::vocabulary_size, 50'257);
  recorder.journal().write(traits);
  attach();
  in_forward([&] {
    steps.saw_batch(std::array<std::int64_t, 2>{1, 1000}, {1, 1000});
    change(1, 192 << 20);  // 1000 × 50,257 × 4 bytes, in whole segments.
    change(2, 60 << 20);
  });
  EXPECT_EQ(analyze::logits_dominate(close()).value_or(analyze::Finding{}).cost_bytes, 192 << 20);
}

class DeviceSamples : public OnDevice {
 protected:
  analyze::DeviceUse sample(const std::string& uuid) {
    recorder.memory_events().device_levels().set(10 * kGiB, 14 * kGiB);
    recorder.sample_device(uuid, fs::path(FAKES_DIRECTORY) / "libfake_nvml.so");
    await([this] { return !log().device.samples.empty() || !log().gaps.empty(); });
    return close().devices.ranks.at(0);
  }

  [[nodiscard]] store::ProcessLog log() const {
    return store::read_process_log(recorder.log_file());
  }

  template <class Condition>
  static void await(Condition is_met) {
    while (!system::wait_briefly(is_met)) {
    }
  }

  static int ask(const char* question) {
    return reinterpret_cast<int (*)()>(fake_symbol("libfake_nvml.so", question))();
  }

  /// A minute of steps, in the last `seconds` of which the clock is halved for these reasons.
  std::optional<analyze::Finding> throttled(int seconds, std::int64_t reasons,
                                            std::int64_t limit_w = 700) {
    for (int second = 0; second <= 60; ++second) {
      const bool is_held = second > 60 - seconds;
      store::DeviceSample reading{steps.now_ns()};
      reading.figures.add(DeviceField::clock_reasons, is_held ? reasons : 0);
      reading.figures.add(DeviceField::clock_mhz, is_held ? 990 : 1980);
      reading.figures.add(DeviceField::max_clock_mhz, 1980);
      reading.figures.add(DeviceField::temperature_c, is_held ? 91 : 70);
      reading.figures.add(DeviceField::power_limit_mw, limit_w * 1000);
      reading.figures.add(DeviceField::default_power_limit_mw, 700'000);
      recorder.journal().write(reading);
      steps.begin_step();
      pass(1);
      steps.end_step();
    }
    return analyze::throttling(close());
  }
};

TEST_F(DeviceSamples, ReconcileMemoryForTheDeviceWithThatUuid) {
  const analyze::DeviceUse use = sample("22222222-2222-2222-2222-222222222222");
  EXPECT_EQ(use.index, 2);
  EXPECT_EQ(use.power_w.value(), 300);
  EXPECT_EQ(use.utilization.value(), 0.9);
  EXPECT_EQ(use.temperature_c, 62);
  EXPECT_EQ(use.energy_j, 5 * (std::ssize(log().device.samples) - 1));
  const analyze::MemoryHolders held = use.holders.value_or(analyze::MemoryHolders{});
  EXPECT_EQ(held.allocated, 10 * kGiB);
  EXPECT_EQ(held.cached, 4 * kGiB);
  EXPECT_EQ(held.outside_allocator, kGiB);
  EXPECT_EQ(held.other_processes, 3 * kGiB);
  EXPECT_EQ(ask("fake_users"), 0);
}

TEST_F(DeviceSamples, OfAMigSliceHaveMemoryAndNoPower) {
  const analyze::DeviceUse use = sample("33333333-3333-3333-3333-333333333333");
  EXPECT_EQ(use.holders.value_or(analyze::MemoryHolders{}).used, 18 * kGiB);
  EXPECT_FALSE(use.power_w.value());
  EXPECT_FALSE(use.throttling);
  EXPECT_TRUE(has_gap(summary(), "ranks.device.power_w"));
}

TEST_F(DeviceSamples, InAContainerDoNotGuessWhichProcessThisIs) {
  const auto held = sample("GPU-11111111-1111-1111-1111-111111111111").holders;
  EXPECT_EQ(held.value_or(analyze::MemoryHolders{}).cached, 4 * kGiB);
  EXPECT_FALSE(held.value_or(analyze::MemoryHolders{}).other_processes);
  EXPECT_TRUE(has_gap(summary(), "ranks.device.memory_bytes"));
}

TEST_F(DeviceSamples, OfAnUnknownDeviceAreAGap) {
  EXPECT_FALSE(sample("nowhere").holders);
  EXPECT_PRED2(says, log().gaps.at(0).why, "no device with the UUID nowhere");
  EXPECT_EQ(ask("fake_users"), 0);
}

TEST_F(DeviceSamples, ThatHangHoldUpNeitherTheLedgerNorTheEnd) {
  recorder.sample_device("44444444-4444-4444-4444-444444444444",
                         fs::path(FAKES_DIRECTORY) / "libfake_nvml.so");
  await([] { return ask("fake_is_hanging") == 1; });
  recorder.restart_ledger();
  recorder.memory_events().push({memory::EventKind::allocate, 1, 512});
  const analyze::Summary run = close();
  EXPECT_EQ(run.status, Status::finished);
  EXPECT_EQ(run.memory.peak.value_or(analyze::Peak{}).bytes, 512);
  EXPECT_TRUE(has_gap(run, "ranks.device"));
  EXPECT_EQ(ask("fake_answer"), 1);
  await([] { return ask("fake_users") == 0; });
}

TEST_F(DeviceSamples, ShowThrottlingByHeatWithItsCost) {
  const analyze::Finding finding = throttled(30, 0x20).value_or(analyze::Finding{});
  EXPECT_PRED2(says, finding.message, "slowed by heat for 30.0 s, 50% of the time, at up to 91 °C");
  EXPECT_EQ(finding.cost_s, 15);
}

TEST_F(DeviceSamples, ShowALoweredPowerLimit) {
  EXPECT_PRED2(says, throttled(60, 0x4, 300).value_or(analyze::Finding{}).next_step, "power limit");
}

TEST_F(DeviceSamples, AtTheDefaultPowerLimitAreHealthy) { EXPECT_FALSE(throttled(60, 0x4)); }

TEST_F(DeviceSamples, WithAMomentOfHeatAreHealthy) { EXPECT_FALSE(throttled(3, 0x20)); }

TEST(DeviceRecords, ComeBackWholeOrNotAtAll) {
  store::DeviceSample sample{5};
  sample.figures.add(DeviceField::power_mw, 300'000);
  std::string body;
  encode(body, sample);
  store::DeviceLog log;
  constexpr auto kType = static_cast<std::uint64_t>(store::DeviceSample::kType);
  for (std::size_t size = 0; size < body.size(); ++size) {
    EXPECT_FALSE(log.add({kType, std::string_view(body).substr(0, size)})) << size;
  }
  EXPECT_TRUE(log.add({kType, body + "a later field"}));
  ASSERT_EQ(log.samples.size(), 1);
  EXPECT_EQ(log.samples[0].figures, sample.figures);
}

}  // namespace
}  // namespace stepscope::test
