// Brings small tensors from a CUDA device to the host, with no kernel and no wait.
//
// A copy goes into the calling thread's stream, so it sees a tensor as the work before it left it.
// Its bytes are handed over later, in order, once the device has passed an event behind it.
//
// One thread at a time.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "record/recorder.hpp"
#include "record/sources/device/cuda_runtime.hpp"

namespace stepscope::record {

class Downloads : public Source {
 public:
  struct Region {
    const void* data = nullptr;
    std::size_t bytes = 0;
  };
  /// Gets where each region lies on the host, for the time of the call.
  using Deliver = std::function<void(std::span<const void* const>)>;

  /// `pinned` and `events` bound what can be under way, and outlive it. Nothing is started until
  /// the bytes at `probe`, on the device, have arrived as `expected`.
  Downloads(Recorder& recorder, std::shared_ptr<CudaRuntime> runtime, std::span<char> pinned,
            std::vector<CudaRuntime::Event> events, const void* probe, std::string expected);

  /// For values that belong to `step`. False if the caller must find another way.
  bool start(std::span<const Region> regions, std::int64_t step, Deliver deliver);

  void deliver_ready();
  /// For a caller that has waited for every event.
  void deliver_all();
  [[nodiscard]] bool is_idle() const { return under_way_.empty(); }
  [[nodiscard]] int device() const { return runtime_->device(); }

  void end_step(std::int64_t /*settled*/) override { deliver_ready(); }

 private:
  struct Download {
    std::size_t begin;  ///< In the pinned memory,
    std::size_t end;    ///< and so is this.
    CudaRuntime::Event event;
    std::int64_t step;
    std::vector<const void*> places;
    Deliver deliver;
  };

  bool enqueue(std::span<const Region> regions, std::int64_t step, Deliver deliver);
  [[nodiscard]] std::optional<std::size_t> room_for(std::size_t bytes) const;
  void deliver_first();
  void give_up();
  void tell_clock();

  Recorder& recorder_;
  std::shared_ptr<CudaRuntime> runtime_;
  std::span<char> pinned_;
  std::vector<CudaRuntime::Event> events_;
  std::deque<Download> under_way_;
  std::size_t started_ = 0;
  bool is_tested_ = false;
};

}  // namespace stepscope::record
