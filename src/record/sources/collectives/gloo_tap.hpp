// Sees gloo's worker threads begin and end each collective, by patching one of libtorch's own
// imports. A future's callback would do too, but it takes the GIL on those threads, which delays
// the result, and reduce-scatter has no future.
#pragma once

#include <memory>
#include <string_view>

#include "base/threads.hpp"

namespace stepscope::record {

class CollectiveTotals;

/// Feeds the totals for as long as it exists. A process has one at most.
class GlooTap {
 public:
  /// Null if the library is not loaded, lacks the import, or is already tapped.
  static std::unique_ptr<GlooTap> attach(CollectiveTotals& totals,
                                         std::string_view library = "libtorch_cpu.so");
  GlooTap(const GlooTap&) = delete;
  GlooTap& operator=(const GlooTap&) = delete;
  ~GlooTap();

 private:
  GlooTap() = default;

  ForkWatch fork_;
};

}  // namespace stepscope::record
