// Tells cheaply that a pass is no tracer's.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>

#include "bindings/training/wrappers.hpp"
#include "system/import_patch.hpp"

namespace stepscope::bindings {

class TracerSigns {
 public:
  /// `functions` are torch's, in C. Each is true under a tracer that works through the dispatcher.
  /// `flag` is the place of a variable that is set under one that does not.
  TracerSigns(nb::tuple functions, const nb::tuple& flag)
      : functions_(std::move(functions)), flag_(flag) {}

  /// The functions are dear when cold. None can have changed while the dispatch keys that this
  /// thread includes and excludes are as they were, and those are two words that c10 exports.
  bool any() {
    thread_local const void* const keys =
        system::find_symbol("libc10.so", "_ZN3c104impl26raw_local_dispatch_key_setE");
    if (flag_.is_set()) return true;
    Keys now{};
    if (keys != nullptr) std::memcpy(now.data(), keys, sizeof now);
    if (keys != nullptr && now == without_tracer_) return false;
    if (std::any_of(functions_.begin(), functions_.end(),
                    [](nb::handle function) { return is_true(function()); })) {
      return true;
    }
    without_tracer_ = now;
    return false;
  }

 private:
  using Keys = std::array<std::uint64_t, 2>;

  nb::tuple functions_;
  Variable flag_;
  std::optional<Keys> without_tracer_;
};

}  // namespace stepscope::bindings
