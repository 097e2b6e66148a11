// Stands in for libc10: it calls its own exported allocator through its import table.
#include <cstdlib>

// NOLINTBEGIN(misc-use-internal-linkage): being exported is the point.
namespace c10 {

__attribute__((noinline)) void* alloc_cpu(std::size_t bytes) {
  void* block = nullptr;
  return ::posix_memalign(&block, 64, bytes) == 0 ? block : nullptr;
}

__attribute__((noinline)) void free_cpu(void* block) { std::free(block); }

}  // namespace c10
// NOLINTEND(misc-use-internal-linkage)

extern "C" void allocate_and_free(std::size_t bytes) { c10::free_cpu(c10::alloc_cpu(bytes)); }
