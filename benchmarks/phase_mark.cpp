// What a phase mark costs through the public C++ API, beside reading the clock.
//
// Time is the CPU time of the whole process, so the threads that replay and write the marks count.
// Prints the nanoseconds of a reading and of a mark, a round to a line.
#include <chrono>
#include <cstdio>
#include <ctime>

#include "stepscope/run.hpp"

namespace {

constexpr int kRounds = 21;
constexpr int kSteps = 50'000;
constexpr int kMicroBatches = 4;
/// Three phases for each micro-batch, the optimizer and the step itself, each entered and left.
constexpr int kMarksPerStep = 2 * (3 * kMicroBatches + 2);

template <class Step>
double ns_per_mark(Step step) {
  const std::clock_t start = std::clock();
  for (int i = 0; i < kSteps; ++i) step();
  return static_cast<double>(std::clock() - start) * 1e9 / CLOCKS_PER_SEC / kSteps / kMarksPerStep;
}

void read_clock() {
  for (int i = 0; i < kMarksPerStep; ++i) {
    [[maybe_unused]] volatile auto ns = std::chrono::steady_clock::now().time_since_epoch().count();
  }
}

void mark_phases(stepscope::Run& run) {
  using stepscope::Phase;
  const auto step = run.step();
  for (int i = 0; i < kMicroBatches; ++i) {
    for (const Phase phase : {Phase::data, Phase::forward, Phase::backward}) {
      const auto scope = run.phase(phase);
    }
  }
  const auto scope = run.phase(Phase::optimizer);
}

}  // namespace

int main(int count, char** words) {
  if (count != 2) {
    std::fputs("usage: phase_mark DIR\n", stderr);
    return 2;
  }
  stepscope::Run run(words[1]);
  for (int round = 0; round < kRounds; ++round) {
    const double clock_ns = ns_per_mark(read_clock);
    std::printf("%f %f\n", clock_ns, ns_per_mark([&run] { mark_phases(run); }));
  }
}
