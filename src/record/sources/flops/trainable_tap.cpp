#include "record/sources/flops/trainable_tap.hpp"

#include <array>
#include <utility>

#include "record/sources/memory/tap_hook.hpp"

namespace stepscope::record {
namespace {

/// c10::TensorImpl's.
constexpr const char* kSetRequiresGrad = "_ZN3c1010TensorImpl17set_requires_gradEb";
constexpr const char* kRequiresGrad = "_ZNK3c1010TensorImpl13requires_gradEv";

constinit std::array<memory::Hook, TrainableTap::kMostLibraries> setters{
    {{kSetRequiresGrad}, {kSetRequiresGrad}}};
std::atomic<bool (*)(const void*)> requires_grad{nullptr};
std::atomic<std::uint64_t> change_count{0};
int open_taps = 0;

// Every function that makes a tensor sets it, mostly to what it is. The original may throw.
template <std::size_t kHook>
void on_set_requires_grad(void* tensor, bool value) {
  const bool changes = requires_grad.load(std::memory_order_relaxed)(tensor) != value;
  setters[kHook].next<void(void*, bool)>()(tensor, value);
  if (changes) change_count.fetch_add(1, std::memory_order_relaxed);
}

}  // namespace

TrainableTap::TrainableTap(const std::vector<std::string>& libraries) {
  ++open_taps;
  const std::array replacements = {&on_set_requires_grad<0>, &on_set_requires_grad<1>};
  for (std::size_t i = 0; i < std::min(libraries.size(), kMostLibraries); ++i) {
    void* getter = system::find_symbol(libraries[i], kRequiresGrad);
    if (getter == nullptr) continue;
    requires_grad = reinterpret_cast<bool (*)(const void*)>(getter);
    setters[i].install(libraries[i], reinterpret_cast<void*>(replacements[i]));
  }
}

std::uint64_t TrainableTap::changes() { return change_count.load(std::memory_order_relaxed); }

void TrainableTap::stop() {
  if (!std::exchange(is_open_, false) || --open_taps > 0) return;
  for (memory::Hook& hook : setters) hook.remove();
}

}  // namespace stepscope::record
