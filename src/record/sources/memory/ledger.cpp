#include "record/sources/memory/ledger.hpp"

#include <algorithm>

namespace stepscope::memory {
namespace {

using store::id_of;
using store::index_of;
using store::MemoryWindow;

bool matters_while_paused(EventKind kind) {
  return kind == EventKind::restart || kind == EventKind::leave_host;
}

}  // namespace

void Ledger::change_books(const Event& event) {
  const auto step = static_cast<std::int64_t>(event.subject);
  if (paused_ && !matters_while_paused(event.kind)) return;
  switch (event.kind) {
    case EventKind::allocate:
    case EventKind::allocate_with_grad:
      allocate(event);
      break;
    case EventKind::free:
      on_device_ ? free_on_device(event) : remove(books_.by_address.remove(event.subject));
      break;
    case EventKind::total:
      set_total(static_cast<std::int64_t>(event.value));
      break;
    case EventKind::leave_host:
      forget_all(/*paused=*/true);
      on_device_ = true;
      highest_closed_bytes_ = highest_reported_bytes_ = 0;
      break;
    case EventKind::categorize:
      categorize(books_.by_address.find(event.subject), category_in(event.value));
      break;
    case EventKind::claim_batch:
      if (const std::uint32_t index = books_.by_address.find(event.subject);
          index != AddressMap::kAbsent && books_.blocks[index].category == Category::temporaries) {
        categorize(index, Category::other);
      }
      break;
    case EventKind::seed:
      seed(event);
      break;
    case EventKind::seeds_complete:
      drop_stale_seeds();
      break;
    case EventKind::phase:
      break;
    case EventKind::boundary:
      close_window(static_cast<MemoryWindow>(event.value), step);
      break;
    case EventKind::restart:
    case EventKind::pause:
      forget_all(event.kind == EventKind::pause);
      break;
    case EventKind::module:
      enter_module(static_cast<std::int64_t>(event.subject),
                   static_cast<std::uint16_t>(event.value));
      break;
    case EventKind::force:
      forced_ = event.subject != 0 ? std::optional(category_in(event.value)) : std::nullopt;
      break;
    case EventKind::assign:
      if (const std::uint32_t index = books_.by_address.find(event.subject);
          index != AddressMap::kAbsent) {
        books_.blocks[index].module = static_cast<std::uint16_t>(event.value);
      }
      break;
  }
  if (books_.changes.size() >= kMaxWindowChanges) {
    close_window(MemoryWindow::part, place_.step);
    if (books_.by_address.size() > kMaxLiveBlocks) {
      overflowed_ = true;
      forget_all(/*paused=*/true);
    }
  }
}

std::uint32_t Ledger::unused_index() {
  auto index = static_cast<std::uint32_t>(books_.blocks.size());
  if (books_.unused.empty()) {
    books_.blocks.emplace_back();
  } else {
    index = books_.unused.back();
    books_.unused.pop_back();
  }
  return index;
}

void Ledger::grow(std::int64_t bytes) {
  books_.live_bytes += bytes;
  if (books_.live_bytes <= books_.peak_bytes) return;
  books_.peak_bytes = books_.live_bytes;
  books_.peak_changes = static_cast<std::uint32_t>(books_.changes.size());
  books_.peak_place = place_;
}

std::uint32_t Ledger::add(std::uint64_t address, std::int64_t bytes, Category category) {
  const std::uint32_t index = unused_index();
  // An address that is taken belonged to a block whose free was not seen, such as a mapped one.
  remove(books_.by_address.put(address, index));
  books_.changes.push_back(index << 1);
  const auto born = static_cast<std::uint32_t>(books_.changes.size());
  books_.blocks[index] = {bytes,    born,  kAlive, static_cast<std::uint16_t>(place_.phase),
                          category, false, false,  false,
                          module_};
  grow(bytes);
  return index;
}

void Ledger::remove(std::uint32_t index) {
  if (index == AddressMap::kAbsent) return;
  Block& block = books_.blocks[index];
  books_.changes.push_back(index << 1 | 1);
  block.died = static_cast<std::uint32_t>(books_.changes.size());
  block.may_be_state = false;
  books_.live_bytes -= block.bytes;
  if (block.category == Category::parameters && !block.is_forced) ++parameters_freed_;
}

void Ledger::allocate(const Event& event) {
  if (event.subject == 0) return;
  const bool recomputed =
      event.kind == EventKind::allocate_with_grad && place_.phase == id_of(Phase::backward);
  const std::uint32_t index =
      add(event.subject, static_cast<std::int64_t>(event.value),
          forced_.value_or(recomputed ? Category::activations : place_.category));
  books_.blocks[index].is_forced = forced_.has_value();
  if (!forced_ && place_.phase == id_of(Phase::optimizer)) {
    books_.blocks[index].may_be_state = true;
    books_.made_by_optimizer.push_back(index);
  }
}

void Ledger::categorize(std::uint32_t index, Category category) {
  if (index == AddressMap::kAbsent) return;
  Block& block = books_.blocks[index];
  if (block.born == 0) block.count_in(books_.at_window_start, -1);
  block.category = category;
  if (block.born == 0) block.count_in(books_.at_window_start, 1);
  block.may_be_state = false;
}

// This and the other rare changes stay out of line, to keep the frame of the usual ones small.
[[gnu::noinline]] void Ledger::seed(const Event& event) {
  if (event.subject == 0) return;
  const auto bytes = static_cast<std::int64_t>(event.value >> kCategoryBits);
  if (on_device_) {
    seed_on_device(event.subject, bytes, category_in(event.value));
    return;
  }
  std::uint32_t index = books_.by_address.find(event.subject);
  if (index == AddressMap::kAbsent || books_.blocks[index].bytes < bytes) {
    index = add(event.subject, bytes, category_in(event.value));
    books_.seeded.push_back({event.subject, index});
  }
  categorize(index, category_in(event.value));
  books_.blocks[index].seeded_again = true;
}

[[gnu::noinline]] void Ledger::drop_stale_seeds() {
  std::erase_if(books_.seeded, [this](const Seeded& seeded) {
    if (books_.by_address.find(seeded.address) != seeded.index) return true;
    if (std::exchange(books_.blocks[seeded.index].seeded_again, false)) return false;
    remove(books_.by_address.remove(seeded.address));
    return true;
  });
}

[[gnu::noinline]] void Ledger::forget_all(bool paused) {
  books_ = {};
  forced_.reset();
  module_ = store::kNoModule;
  changes_reported_ = 0;
  paused_ = paused;
}

[[gnu::noinline]] void Ledger::close_window(MemoryWindow window, std::int64_t step) {
  std::erase_if(books_.made_by_optimizer, [this, window](std::uint32_t index) {
    if (books_.blocks[index].may_be_state && window == MemoryWindow::step) {
      categorize(index, Category::optimizer);
    }
    return !books_.blocks[index].may_be_state;
  });
  if (on_device_ && window == MemoryWindow::step) find_workspaces();
  report(window, step, books_.at_window_start);
  highest_closed_bytes_ = std::max(highest_closed_bytes_, books_.peak_bytes);

  for (const std::uint32_t change : books_.changes) {
    books_.blocks[change >> 1].born = 0;
    if ((change & 1) == 0) continue;
    books_.blocks[change >> 1].died = 0;
    books_.unused.push_back(change >> 1);
  }
  std::erase_if(books_.seeded,
                [this](const Seeded& seeded) { return books_.blocks[seeded.index].died == 0; });
  books_.changes.clear();
  books_.stretches.clear();
  changes_reported_ = 0;
  books_.peak_bytes = books_.live_bytes;
  books_.peak_changes = 0;
  books_.peak_place = place_;
}

void Ledger::report_provisional() {
  if (books_.changes.size() == changes_reported_) return;
  changes_reported_ = books_.changes.size();
  store::BytesByCategory live = books_.at_window_start;
  report(MemoryWindow::provisional, place_.step, live);
}

/// Runs the window's changes over `live`.
void Ledger::report(MemoryWindow window, std::int64_t step, store::BytesByCategory& live) {
  if (books_.peak_bytes == 0) return;
  WindowReport result;
  if (!books_.stretches.empty() && window != MemoryWindow::provisional) {
    result.scan = scanned_memory(live);
  }
  store::Memory& memory = result.memory;
  memory = {window, step, books_.peak_place.step, books_.peak_place.phase, live, live};
  for (std::size_t done = 0; done < books_.changes.size();) {
    const std::uint32_t change = books_.changes[done];
    const Block& block = books_.blocks[change >> 1];
    block.count_in(live, (change & 1) != 0 ? -1 : 1);
    for (const std::size_t category : {index_of(block.category), index_of(Category::other)}) {
      memory.max[category] = std::max(memory.max[category], live[category]);
    }
    if (++done == books_.peak_changes) memory.at_peak = live;
  }
  memory.at_end = live;
  if (books_.peak_bytes > highest_closed_bytes_) result.largest = largest_at_peak();
  highest_reported_bytes_ = std::max(highest_reported_bytes_, books_.peak_bytes);
  report_(result);
}

store::LargestBlocks Ledger::largest_at_peak() const {
  std::vector<store::LargeBlock> largest;
  for (const Block& block : books_.blocks) {
    if (!is_alive_at_peak(block)) continue;
    const auto smaller = std::ranges::upper_bound(largest, block.described().bytes, std::greater(),
                                                  &store::LargeBlock::bytes);
    largest.insert(smaller, block.described());
    if (largest.size() > kLargestBlocksKept) largest.pop_back();
  }
  return {std::move(largest)};
}

}  // namespace stepscope::memory
