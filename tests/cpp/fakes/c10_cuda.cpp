// Stands in for libc10_cuda: it reports each block to the profiler through its import table.
#include <cstddef>
#include <cstdint>

namespace {

std::int64_t profiled_calls = 0;

}  // namespace

// NOLINTBEGIN(misc-use-internal-linkage): being exported is the point.
namespace c10 {

struct Device {
  std::int8_t type;
  std::int8_t index;
};

__attribute__((noinline)) void reportMemoryUsageToProfiler(void*, std::int64_t, std::size_t,
                                                           std::size_t, Device) {
  ++profiled_calls;
}

__attribute__((noinline)) void reportOutOfMemoryToProfiler(std::int64_t, std::size_t, std::size_t,
                                                           Device) {
  ++profiled_calls;
}

}  // namespace c10
// NOLINTEND(misc-use-internal-linkage)

extern "C" {

void report_usage(void* block, std::int64_t change, std::size_t allocated, std::size_t reserved,
                  std::int8_t index) {
  c10::reportMemoryUsageToProfiler(block, change, allocated, reserved, {1, index});
}

void report_refusal(std::int64_t bytes, std::size_t allocated, std::size_t reserved,
                    std::int8_t index) {
  c10::reportOutOfMemoryToProfiler(bytes, allocated, reserved, {1, index});
}

std::int64_t profiler_calls() { return profiled_calls; }
}
