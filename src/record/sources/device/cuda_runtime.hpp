// Calls the CUDA runtime that torch has loaded, without linking to it.
//
// It makes no event, stream or buffer: those are torch's, and torch can use them too. So whenever
// it declines, the caller has a slower way to do the same. After one error it always declines, and
// it is torch's way that then learns what went wrong.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>

namespace stepscope::record {

class CudaRuntime {
 public:
  using Event = void*;
  using Stream = void*;

  /// The runtime's functions of these names. Each returns a cudaError_t.
  struct Functions {
    int (*get_device)(int* device);
    int (*get_last_error)();
    int (*stream_is_capturing)(Stream, int* status);
    int (*event_record)(Event, Stream);
    int (*event_query)(Event);
    int (*event_elapsed_time)(float* ms, Event from, Event to);
    int (*memcpy_async)(void* to, const void* from, std::size_t bytes, int kind, Stream);
    /// From torch's stable C interface.
    int (*current_stream)(std::int32_t device, Stream*);
  };

  /// Those that `library` would call. Nothing unless all are there.
  static std::optional<Functions> find(std::string_view library);

  /// While `is_off_limits`, the device is not called at all.
  CudaRuntime(const Functions& functions, int device, std::function<bool()> is_off_limits)
      : call_(functions), device_(device), is_off_limits_(std::move(is_off_limits)) {}

  /// This thread's stream. Nothing while it captures a graph, or another device is the current one.
  /// The calls below may follow only one that gave a stream.
  std::optional<Stream> stream();

  bool record(Event event, Stream stream) { return succeeded(call_.event_record(event, stream)); }
  bool has_passed(Event event) { return succeeded(call_.event_query(event)); }
  /// Nothing until the device has passed both.
  std::optional<float> elapsed_ms(Event from, Event to);
  /// `to` is in pinned memory, so it does not wait.
  bool copy_to_host(void* to, const void* from, std::size_t bytes, Stream stream);

  /// For a self-test that failed.
  void distrust() { is_trusted_ = false; }
  [[nodiscard]] bool is_trusted() const { return is_trusted_; }
  [[nodiscard]] int device() const { return device_; }

 private:
  bool succeeded(int error);

  Functions call_;
  int device_;
  bool is_trusted_ = true;
  std::function<bool()> is_off_limits_;
};

}  // namespace stepscope::record
