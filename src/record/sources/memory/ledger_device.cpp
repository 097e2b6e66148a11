// The ledger's extra work on a device, where its total must be the allocator's own.
//
// What the allocator holds beyond the known allocations is `unseen`, and counts as `other`:
// allocations older than the tap, until a walk registers them or they are freed, and the rounding
// of the registered ones.
#include <algorithm>

#include "record/sources/memory/ledger.hpp"

namespace stepscope::memory {
namespace {

constexpr std::size_t kOther = store::index_of(Category::other);

}  // namespace

void Ledger::set_total(std::int64_t bytes) {
  const std::int64_t more = bytes - state_.live_bytes;
  if (std::exchange(state_.has_total, true)) {
    change_unseen(more);
  } else if (more > 0) {  // It was there all along.
    state_.unseen_bytes = more;
    state_.at_window_start[kOther] += more;
    state_.live_bytes += more;
    state_.peak_bytes += more;
    if (state_.peak_changes == 0) state_.peak_place = place_;
  }
}

// Records a free with no matching allocation, so the total drops; a negative size raises it.
void Ledger::change_unseen(std::int64_t bytes) {
  bytes = std::max(bytes, -state_.unseen_bytes);
  if (bytes == 0) return;
  const std::uint32_t index = unused_index();
  state_.changes.push_back(index << 1 | 1);
  state_.allocations[index] = {.bytes = -bytes, .born = kAlive, .died = 0};
  state_.unseen_bytes += bytes;
  grow(bytes);
}

void Ledger::free_on_device(const Event& event) {
  const std::uint32_t index = state_.by_address.remove(event.subject);
  const std::int64_t known = index == AddressMap::kAbsent ? 0 : state_.allocations[index].bytes;
  remove(index);
  change_unseen(known - static_cast<std::int64_t>(event.value));
}

void Ledger::register_on_device(std::uint64_t address, std::int64_t bytes, Category category) {
  std::uint32_t index = state_.by_address.find(address);
  if (index == AddressMap::kAbsent) {
    // Then it is not the allocator's, as a paged optimizer's state is not.
    if (bytes > state_.unseen_bytes) return;
    state_.unseen_bytes -= bytes;
    index = unused_index();
    state_.by_address.put(address, index);
    state_.allocations[index] = {.bytes = bytes, .born = 0, .died = kAlive};
  }
  Allocation& allocation = state_.allocations[index];
  const std::int64_t rounding = std::clamp<std::int64_t>(allocation.bytes - bytes, 0, UINT32_MAX);
  if (allocation.born == 0) allocation.count_in(state_.at_window_start, -1);
  allocation.rounding = static_cast<std::uint32_t>(rounding);
  if (allocation.born == 0) allocation.count_in(state_.at_window_start, 1);
  categorize(index, category);
}

// cuBLAS takes its workspaces from the allocator in the first passes, and keeps them. The first
// step's outputs also outlive it, but not the second.
void Ledger::find_workspaces() {
  const auto is_unowned = [this](std::uint32_t index) {
    const Category category = state_.allocations[index].category;
    return category == Category::activations || category == Category::temporaries;
  };
  if (++state_.steps == 1) {
    state_.by_address.for_each([&](std::uint64_t address, std::uint32_t index) {
      if (is_unowned(index)) state_.outlived_first_step.push_back({address, index});
    });
    return;
  }
  for (const auto [address, index] : std::exchange(state_.outlived_first_step, {})) {
    if (state_.by_address.find(address) == index && is_unowned(index)) {
      categorize(index, Category::other);
    }
  }
}

}  // namespace stepscope::memory
