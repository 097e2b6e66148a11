// The device clock's events, recorded and read straight through the CUDA runtime.
//
// They stay torch's own. Torch makes and first records each, takes over at each change of stream
// and whenever the runtime declines, and repeats the first readings as a self-test.
#pragma once

#include <memory>
#include <vector>

#include "record/clock/device_clock.hpp"
#include "record/sources/device/cuda_runtime.hpp"

namespace stepscope::record {

/// Events that a framework records for us, and whose handles it can name.
class SharedEvents : public DeviceEvents {
 public:
  struct Handles {
    CudaRuntime::Event event = nullptr;
    CudaRuntime::Stream stream = nullptr;
  };

  /// Of the slot that has just been recorded. Nothing if it cannot say.
  virtual std::optional<Handles> handles(std::uint32_t slot) = 0;
};

class CudaEvents : public DeviceEvents {
 public:
  static constexpr int kCheckedReadings = 4;

  CudaEvents(std::shared_ptr<CudaRuntime> runtime, std::unique_ptr<SharedEvents> torch)
      : runtime_(std::move(runtime)), torch_(std::move(torch)) {}

  bool record(std::uint32_t slot) override;
  std::optional<std::int64_t> elapsed_ns(std::uint32_t from, std::uint32_t to) override;
  void wait_for(std::uint32_t slot) override { torch_->wait_for(slot); }

 private:
  std::shared_ptr<CudaRuntime> runtime_;
  std::unique_ptr<SharedEvents> torch_;
  std::vector<CudaRuntime::Event> events_;     ///< By slot.
  std::optional<CudaRuntime::Stream> stream_;  ///< The one in which torch last recorded.
  int readings_to_check_ = kCheckedReadings;
};

}  // namespace stepscope::record
