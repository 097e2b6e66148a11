#include "record/sources/memory/counted_memory.hpp"

#include <algorithm>

namespace stepscope::memory {

// Only the parameters are sure to be there at every moment.
store::BytesByCategory CountedMemory::divide(std::int64_t bytes) const {
  constexpr std::size_t kParameters = store::index_of(Category::parameters);
  store::BytesByCategory parts{};
  parts[kParameters] = std::min(owned_[kParameters], bytes);
  parts[store::index_of(Category::other)] = bytes - parts[kParameters];
  return parts;
}

std::optional<store::Memory> CountedMemory::read(const Counters& now, std::int64_t step) {
  const auto window = first_ ? store::MemoryWindow::step : store::MemoryWindow::between;
  if (!first_) first_ = now;
  levels_.set(now.allocated, now.reserved);
  if (now.peak_reserved != first_->peak_reserved) levels_.raise_peak(now.peak_reserved.value_or(0));
  if (!now.peak_allocated) return std::nullopt;
  const bool has_moved = now.peak_allocated != first_->peak_allocated;
  store::Memory memory{window, step, step, store::id_of(Phase::other)};
  memory.at_peak = divide(has_moved ? *now.peak_allocated : now.allocated);
  memory.at_end = divide(now.allocated);
  std::ranges::transform(memory.at_peak, owned_, memory.max.begin(), std::ranges::max);
  return memory;
}

}  // namespace stepscope::memory
