#include "steps/memory_history.hpp"

#include <algorithm>
#include <span>

namespace stepscope::steps {
namespace {

using store::MemoryWindow;

constexpr std::size_t kMostEarlyWindows = 256;

void raise_each(store::BytesByCategory& maxima, const store::BytesByCategory& other) {
  std::ranges::transform(maxima, other, maxima.begin(), std::ranges::max);
}

}  // namespace

const store::Memory* MemoryHistory::add(const store::Memory& window, bool is_counted) {
  const std::int64_t peak_bytes = store::total(window.at_peak);
  last_ = window.at_end;
  open_.reset();
  if (window.window == MemoryWindow::provisional) {
    open_ = {window, peak_bytes};
    return nullptr;
  }
  ++closed_windows_;
  if (is_counted && first_counted_.size() < kMostEarlyWindows) first_counted_.push_back(window);
  last_is_highest_ = !highest_closed_ || peak_bytes > highest_closed_->peak_bytes;
  if (last_is_highest_) highest_closed_ = {window, peak_bytes};
  raise_each(max_, window.max);

  const store::Memory* whole = &window;
  if (first_parts_) {
    whole = &(joined_ = window);
    if (store::total(first_parts_->at_peak) >= peak_bytes) joined_.at_peak = first_parts_->at_peak;
    raise_each(joined_.max, first_parts_->max);
    first_parts_.reset();
  }
  if (window.window == MemoryWindow::part) {
    first_parts_ = *whole;
  } else if (!std::exchange(has_whole_window_, true) && window.window == MemoryWindow::between) {
    after_init_bytes_ = store::total(window.at_end);
  }
  return window.window == MemoryWindow::step ? whole : nullptr;
}

void MemoryHistory::add(const store::LargestBlocks& largest) {
  if (open_) {
    open_->largest = largest.blocks;
  } else if (last_is_highest_ && highest_closed_) {
    highest_closed_->largest = largest.blocks;
  }
}

void MemoryHistory::add(const store::DeviceMemoryBegins& begins) {
  const MemoryHistory host = std::exchange(*this, {});
  const std::uint64_t early =
      host.closed_windows_ - std::min(host.closed_windows_, begins.host_windows);
  const std::span counted(host.first_counted_);
  for (const store::Memory& window : counted.last(std::min<std::size_t>(early, counted.size()))) {
    add(window, /*is_counted=*/false);
  }
}

const MemoryHistory::Window* MemoryHistory::highest() const {
  if (open_ && (!highest_closed_ || open_->peak_bytes > highest_closed_->peak_bytes))
    return &*open_;
  return highest_closed_ ? &*highest_closed_ : nullptr;
}

// An open window's categories are not final, so they count only if its peak is the run's.
store::BytesByCategory MemoryHistory::max() const {
  store::BytesByCategory maxima = max_;
  if (const Window* window = highest()) raise_each(maxima, window->memory.max);
  return maxima;
}

}  // namespace stepscope::steps
