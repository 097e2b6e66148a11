#include "record/sources/device/cuda_runtime.hpp"

#include "system/import_patch.hpp"

namespace stepscope::record {
namespace {

constexpr int kCudaErrorNotReady = 600;
constexpr int kCudaMemcpyDeviceToHost = 2;

}  // namespace

std::optional<CudaRuntime::Functions> CudaRuntime::find(std::string_view library) {
  const auto look_up = [library]<class Function>(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(system::find_symbol(library, name));
    return function != nullptr;
  };
  Functions found{};
  const bool has_all = look_up(found.get_device, "cudaGetDevice") &&
                       look_up(found.get_last_error, "cudaGetLastError") &&
                       look_up(found.stream_is_capturing, "cudaStreamIsCapturing") &&
                       look_up(found.event_record, "cudaEventRecord") &&
                       look_up(found.event_query, "cudaEventQuery") &&
                       look_up(found.event_elapsed_time, "cudaEventElapsedTime") &&
                       look_up(found.memcpy_async, "cudaMemcpyAsync") &&
                       look_up(found.current_stream, "aoti_torch_get_current_cuda_stream");
  return has_all ? std::optional(found) : std::nullopt;
}

// The runtime keeps a thread's last error, and torch would take ours for its next kernel's.
bool CudaRuntime::succeeded(int error) {
  if (error == 0) return true;
  call_.get_last_error();
  if (error != kCudaErrorNotReady) distrust();
  return false;
}

std::optional<CudaRuntime::Stream> CudaRuntime::stream() {
  int current = -1;
  int is_capturing = 0;
  Stream found = nullptr;
  const bool is_usable =
      is_trusted_ && !is_off_limits_() && succeeded(call_.get_device(&current)) &&
      current == device_ && succeeded(call_.current_stream(device_, &found)) &&
      succeeded(call_.stream_is_capturing(found, &is_capturing)) && is_capturing == 0;
  return is_usable ? std::optional(found) : std::nullopt;
}

std::optional<float> CudaRuntime::elapsed_ms(Event from, Event to) {
  float ms = 0;
  const bool is_known = has_passed(to) && succeeded(call_.event_elapsed_time(&ms, from, to));
  return is_known ? std::optional(ms) : std::nullopt;
}

bool CudaRuntime::copy_to_host(void* to, const void* from, std::size_t bytes, Stream stream) {
  return succeeded(call_.memcpy_async(to, from, bytes, kCudaMemcpyDeviceToHost, stream));
}

}  // namespace stepscope::record
