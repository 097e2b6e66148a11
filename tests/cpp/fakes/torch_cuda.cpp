// Stands in for libtorch_cuda: it waits for the device through its import table.
#include <unistd.h>

// NOLINTBEGIN(misc-use-internal-linkage): being exported is the point.
extern "C" {

/// The "stream" is the number of microseconds to wait, and is also the result.
__attribute__((noinline)) int cudaStreamSynchronize(void* stream) {
  const auto microseconds = static_cast<int>(reinterpret_cast<long>(stream));
  ::usleep(static_cast<useconds_t>(microseconds));
  return microseconds;
}

int wait_for_device(void* stream) { return cudaStreamSynchronize(stream); }
}
// NOLINTEND(misc-use-internal-linkage)
