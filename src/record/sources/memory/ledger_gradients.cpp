// How the ledger comes to know gradients by itself.
//
// Asking each parameter for its gradient is the dearest thing that a hook does. But in most jobs
// the gradients are just what a backward pass makes and does not free. The ledger checks that each
// time it is told them. Once it has held a few times in a row, with no new size among them, it need
// not be told: what backward leaves, of such a size, is a gradient. Anything else that backward
// leaves ends this, and so does a check that fails.
#include <algorithm>

#include "record/sources/memory/ledger.hpp"

namespace stepscope::memory {

/// Visits those that are alive, and that no call before has visited.
template <class Visit>
void Ledger::for_each_left_by_backward(Visit visit) {
  std::erase_if(state_.made_by_backward, [this](std::uint32_t index) {
    return !std::exchange(state_.allocations[index].may_be_gradient, false);
  });
  for (const std::uint32_t index : state_.made_by_backward) visit(index);
  state_.made_by_backward.clear();
}

void Ledger::check_gradients(bool has_all_events) {
  constexpr std::size_t kMostSizes = 4096;
  std::vector<std::int64_t>& sizes = state_.gradient_sizes;
  bool agrees = !std::exchange(state_.has_odd_gradient, false);
  for_each_left_by_backward([&](std::uint32_t index) {
    const Allocation& allocation = state_.allocations[index];
    const auto place = std::ranges::lower_bound(sizes, allocation.bytes);
    const bool is_gradient = allocation.category == Category::gradients;
    const bool is_known = place != sizes.end() && *place == allocation.bytes;
    agrees = agrees && is_gradient && is_known;
    if (is_gradient && !is_known && sizes.size() < kMostSizes)
      sizes.insert(place, allocation.bytes);
  });
  if (!has_all_events) return;
  state_.agreements = agrees ? std::min(state_.agreements + 1, kAgreementsToKnow) : 0;
}

void Ledger::infer_gradients() {
  for_each_left_by_backward([this](std::uint32_t index) {
    if (std::ranges::binary_search(state_.gradient_sizes, state_.allocations[index].bytes)) {
      categorize(index, Category::gradients);
    } else {
      state_.agreements = 0;
    }
  });
}

}  // namespace stepscope::memory
