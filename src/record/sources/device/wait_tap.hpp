// Counts and times the host's waits for the device, by patching torch's imports of the three calls
// that wait. Each call is passed on unchanged.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "record/recorder.hpp"
#include "record/sources/code/stack_sampler.hpp"

namespace stepscope::record {

class DeviceWaitTap : public Source {
 public:
  static constexpr std::size_t kMostLibraries = 3;

  /// `stacks` may be null, and then no line is named.
  DeviceWaitTap(Recorder& recorder, const std::vector<std::string>& libraries,
                std::shared_ptr<StackSampler> stacks);
  ~DeviceWaitTap() override { detach(); }

  /// Whether training is in such a wait now. Any thread may ask.
  static bool is_waiting();

  void end_step(std::int64_t settled) override;
  void stop() override { detach(); }

 private:
  template <std::size_t kHook>
  static int on_call(void* argument);

  /// Whether the calling thread works for a training step.
  [[nodiscard]] bool is_in_training() const;
  void count_site();
  void detach();

  Recorder& recorder_;
  std::shared_ptr<StackSampler> stacks_;
  bool is_attached_ = false;

  // Under the tap's lock.
  std::int64_t waits_ = 0;
  std::int64_t wait_ns_ = 0;
  std::map<Frame, std::int64_t> sites_;  ///< Of the scanned step that is under way.
  int lookups_ = 0;
};

}  // namespace stepscope::record
