// Counts the collectives that every step of data-parallel training makes on gloo, by patching the
// vtable of its process group. A kernel in the dispatcher, which counts all others, has to turn
// each argument into a Python object and back, and that costs more than the rest of a step's hooks.
//
// Tensors are read through torch's stable C interface. Of torch's classes, it relies only on a
// tensor being one pointer.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/threads.hpp"

namespace stepscope::record {

class CollectiveTotals;

/// Feeds the totals for as long as it exists. A process has one at most.
class GlooCalls {
 public:
  /// Null if the library lacks what it needs, or is already tapped.
  static std::unique_ptr<GlooCalls> attach(CollectiveTotals& totals,
                                           std::string_view library = "libtorch_cpu.so");
  GlooCalls(const GlooCalls&) = delete;
  GlooCalls& operator=(const GlooCalls&) = delete;
  ~GlooCalls();

  /// The c10d operators whose calls it counts.
  [[nodiscard]] const std::vector<std::string>& operators() const { return operators_; }

  /// gloo makes some collectives out of others. Between these two, this thread's are not counted.
  static void enter_counted_call();
  static void leave_counted_call();

 private:
  GlooCalls() = default;

  std::vector<std::string> operators_;
  ForkWatch fork_;
};

}  // namespace stepscope::record
