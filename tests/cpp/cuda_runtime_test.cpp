// The native device clock and downloads, on a CUDA runtime whose queue runs when it is told to.
#include <cstring>
#include <numeric>
#include <random>

#include "record/sources/device/cuda_events.hpp"
#include "record/sources/device/downloads.hpp"
#include "support.hpp"

namespace stepscope::test {
namespace {

using record::CudaRuntime;

struct FakeCuda {
  struct Event {
    std::optional<float> done_ms;
  };

  static constexpr int kNotReady = 600;
  static inline FakeCuda* only = nullptr;

  FakeCuda() { only = this; }

  int answer(int error) {
    ++calls;
    if (failure != 0) error = failure;
    if (error != 0) last_error = error;
    return error;
  }

  int record(void* event) {
    static_cast<Event*>(event)->done_ms.reset();
    queue.emplace_back([this, event] { static_cast<Event*>(event)->done_ms = now_ms += 2; });
    return answer(0);
  }

  void run(std::size_t most = SIZE_MAX) {
    for (; most > 0 && !queue.empty(); --most, queue.pop_front()) queue.front()();
  }

  static CudaRuntime::Functions functions() {
    return {[](int* device) { return *device = only->device, only->answer(0); },
            [] { return std::exchange(only->last_error, 0); },
            [](void*, int* status) { return *status = only->is_capturing, only->answer(0); },
            [](void* event, void*) { return only->record(event); },
            [](void* event) {
              return only->answer(static_cast<Event*>(event)->done_ms ? 0 : kNotReady);
            },
            [](float* ms, void* from, void* to) {
              *ms = *static_cast<Event*>(to)->done_ms - *static_cast<Event*>(from)->done_ms +
                    only->skew_ms;
              return only->answer(0);
            },
            [](void* to, const void* from, std::size_t bytes, int, void*) {
              if (only->copies) only->queue.emplace_back([=] { std::memcpy(to, from, bytes); });
              return only->answer(0);
            },
            [](std::int32_t, void** stream) { return *stream = only->stream, 0; }};
  }

  std::deque<std::function<void()>> queue;
  std::array<Event, 8> events{};
  void* stream = nullptr;
  float now_ms = 0, skew_ms = 0;
  int device = 0, is_capturing = 0, failure = 0, last_error = 0, calls = 0;
  bool copies = true, is_off_limits = false;
};

/// The same events, as torch would use them.
struct FakeTorchEvents : record::SharedEvents {
  explicit FakeTorchEvents(int& count) : calls(count) {}

  bool record(std::uint32_t slot) override {
    ++calls;
    return cuda.is_capturing == 0 && !cuda.is_off_limits && cuda.record(&cuda.events[slot]) == 0;
  }
  std::optional<std::int64_t> elapsed_ns(std::uint32_t from, std::uint32_t to) override {
    ++calls;
    const std::optional<float> begin = cuda.events[from].done_ms;
    const std::optional<float> end = cuda.events[to].done_ms;
    return begin && end ? std::optional(std::llround((*end - *begin) * 1e6)) : std::nullopt;
  }
  void wait_for(std::uint32_t /*slot*/) override { cuda.run(); }
  std::optional<Handles> handles(std::uint32_t slot) override {
    return Handles{&cuda.events[slot], cuda.stream};
  }

  FakeCuda& cuda = *FakeCuda::only;
  int& calls;
};

class NativeCuda : public InDirectory {
 protected:
  /// Returns how many calls went through torch.
  int time_a_stretch() {
    const int before = torch_calls;
    EXPECT_TRUE(events.record(0) && events.record(1));
    EXPECT_EQ(events.elapsed_ns(0, 1), std::nullopt);
    cuda.run();
    EXPECT_EQ(events.elapsed_ns(0, 1), 2'000'000);
    EXPECT_EQ(cuda.last_error, 0);
    return torch_calls - before;
  }
  void pass_self_test() {
    for (int i = 0; i < record::CudaEvents::kCheckedReadings; ++i) time_a_stretch();
  }

  std::shared_ptr<record::Downloads> downloads() {
    std::vector<void*> handles(cuda.events.size());
    for (std::size_t i = 0; i < handles.size(); ++i) handles[i] = &cuda.events[i];
    return recorder.sources().start<record::Downloads>(recorder, runtime, pinned, handles, "probe",
                                                       "probe");
  }

  FakeCuda cuda;
  int torch_calls = 0;
  std::shared_ptr<CudaRuntime> runtime = std::make_shared<CudaRuntime>(
      FakeCuda::functions(), 0, [this] { return cuda.is_off_limits; });
  record::CudaEvents events{runtime, std::make_unique<FakeTorchEvents>(torch_calls)};
  std::vector<char> pinned = std::vector<char>(2048);
  record::Recorder recorder{directory, {}};
};

TEST_F(NativeCuda, TakesOverFromTorchAfterItsSelfTest) {
  EXPECT_EQ(time_a_stretch(), 3);
  pass_self_test();
  EXPECT_EQ(time_a_stretch(), 0);
}

TEST_F(NativeCuda, AReadingThatDiffersLeavesAllToTorch) {
  cuda.skew_ms = 1;
  pass_self_test();
  EXPECT_EQ(time_a_stretch(), 4);
}

TEST_F(NativeCuda, TorchRecordsOnAnotherStreamOrDevice) {
  pass_self_test();
  cuda.stream = &cuda;
  EXPECT_EQ(time_a_stretch(), 1);
  cuda.device = 1;
  EXPECT_EQ(time_a_stretch(), 4);
  cuda.device = 0;
  EXPECT_EQ(time_a_stretch(), 0);
}

TEST_F(NativeCuda, RecordsNothingInACaptureAndCallsNothingWhileOffLimits) {
  pass_self_test();
  cuda.is_capturing = 1;
  EXPECT_FALSE(events.record(0));
  EXPECT_TRUE(cuda.queue.empty());
  cuda.is_off_limits = true;
  const int calls = cuda.calls;
  EXPECT_FALSE(events.record(0));
  events.elapsed_ns(0, 1);
  EXPECT_EQ(cuda.calls, calls);
}

TEST_F(NativeCuda, AnErrorIsClearedAndEndsItsCalls) {
  pass_self_test();
  cuda.failure = 710;
  EXPECT_EQ(runtime->stream(), std::nullopt);
  EXPECT_EQ(cuda.last_error, 0);
  cuda.failure = 0;
  EXPECT_EQ(time_a_stretch(), 4);
}

TEST_F(NativeCuda, NothingIsDownloadedUntilTheProbeHasArrivedWhole) {
  const std::array regions = {record::Downloads::Region{"x", 1}};
  cuda.copies = false;
  const auto queue = downloads();
  EXPECT_FALSE(queue->start(regions, 1, [](auto) {}));
  cuda.run();
  EXPECT_FALSE(queue->start(regions, 1, [](auto) {}));
  EXPECT_FALSE(runtime->is_trusted());
}

TEST_F(NativeCuda, DownloadsThatAnErrorCutsOffAreAGap) {
  const auto queue = downloads();
  cuda.run();
  const std::array regions = {record::Downloads::Region{"x", 1}};
  EXPECT_TRUE(queue->start(regions, 1, [](auto) { ADD_FAILURE(); }));
  cuda.failure = 710;
  recorder.steps().end_step();
  EXPECT_TRUE(queue->is_idle());
  recorder.close(Status::finished, {});
  EXPECT_TRUE(has_gap(summary(), "device values"));
}

TEST_F(NativeCuda, DownloadsArriveWholeAndInOrderThroughAFullBuffer) {
  std::string source(1000, 0);
  std::iota(source.begin(), source.end(), 0);
  const auto queue = downloads();
  cuda.run();
  std::minstd_rand random(1);
  int started = 0;
  int arrived = 0;
  constexpr int kTries = 2000;
  for (int i = 0; i < kTries; ++i) {
    const std::size_t offset = random() % 300;
    const std::string_view part = std::string_view(source).substr(offset, random() % 700);
    const std::array<record::Downloads::Region, 2> regions = {
        {{"ab", 2}, {&source[offset], part.size()}}};
    started +=
        queue->start(regions, 1,
                     [&, part, turn = started](std::span<const void* const> places) {
                       EXPECT_EQ(std::string_view(static_cast<const char*>(places[0]), 2), "ab");
                       EXPECT_EQ(std::string_view(static_cast<const char*>(places[1]), part.size()),
                                 part);
                       EXPECT_EQ(arrived++, turn);
                     })
            ? 1
            : 0;
    cuda.run(random() % 5);
    queue->deliver_ready();
  }
  cuda.run();
  queue->deliver_all();
  EXPECT_EQ(arrived, started);
  EXPECT_GT(started, kTries / 2);
  EXPECT_LT(started, kTries);
}

}  // namespace
}  // namespace stepscope::test
