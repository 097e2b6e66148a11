// The ledger's extra work on a device, where its total must be the allocator's own.
//
// What the allocator holds beyond the known blocks is `unseen`, and counts as `other`: blocks
// older than the tap, until they are seeded or freed, and the rounding of those that were seeded.
#include <algorithm>

#include "record/sources/memory/ledger.hpp"

namespace stepscope::memory {
namespace {

constexpr std::size_t kOther = store::index_of(Category::other);

}  // namespace

void Ledger::set_total(std::int64_t bytes) {
  const std::int64_t more = bytes - books_.live_bytes;
  if (std::exchange(books_.has_total, true)) {
    change_unseen(more);
  } else if (more > 0) {  // It was there all along.
    books_.unseen_bytes = more;
    books_.at_window_start[kOther] += more;
    books_.live_bytes += more;
    books_.peak_bytes += more;
    if (books_.peak_changes == 0) books_.peak_place = place_;
  }
}

// It is entered as the death of a block that never lived, and whose size may be negative.
void Ledger::change_unseen(std::int64_t bytes) {
  bytes = std::max(bytes, -books_.unseen_bytes);
  if (bytes == 0) return;
  const std::uint32_t index = unused_index();
  books_.changes.push_back(index << 1 | 1);
  books_.blocks[index] = {.bytes = -bytes, .born = kAlive, .died = 0};
  books_.unseen_bytes += bytes;
  grow(bytes);
}

void Ledger::free_on_device(const Event& event) {
  const std::uint32_t index = books_.by_address.remove(event.subject);
  const std::int64_t known = index == AddressMap::kAbsent ? 0 : books_.blocks[index].bytes;
  remove(index);
  change_unseen(known - static_cast<std::int64_t>(event.value));
}

void Ledger::seed_on_device(std::uint64_t address, std::int64_t bytes, Category category) {
  std::uint32_t index = books_.by_address.find(address);
  if (index == AddressMap::kAbsent) {
    // Then it is not the allocator's, as a paged optimizer's state is not.
    if (bytes > books_.unseen_bytes) return;
    books_.unseen_bytes -= bytes;
    index = unused_index();
    books_.by_address.put(address, index);
    books_.blocks[index] = {.bytes = bytes, .born = 0, .died = kAlive};
  }
  Block& block = books_.blocks[index];
  const std::int64_t rounding = std::clamp<std::int64_t>(block.bytes - bytes, 0, UINT32_MAX);
  if (block.born == 0) block.count_in(books_.at_window_start, -1);
  block.rounding = static_cast<std::uint32_t>(rounding);
  if (block.born == 0) block.count_in(books_.at_window_start, 1);
  categorize(index, category);
}

// cuBLAS takes its workspaces from the allocator in the first passes, and keeps them. The first
// step's outputs also outlive it, but not the second.
void Ledger::find_workspaces() {
  const auto is_unowned = [this](std::uint32_t index) {
    const Category category = books_.blocks[index].category;
    return category == Category::activations || category == Category::temporaries;
  };
  if (++books_.steps == 1) {
    books_.by_address.for_each([&](std::uint64_t address, std::uint32_t index) {
      if (is_unowned(index)) books_.outlived_first_step.push_back({address, index});
    });
    return;
  }
  for (const auto [address, index] : std::exchange(books_.outlived_first_step, {})) {
    if (books_.by_address.find(address) == index && is_unowned(index)) {
      categorize(index, Category::other);
    }
  }
}

}  // namespace stepscope::memory
