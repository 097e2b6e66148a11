// Divides one scanned step among the model's modules. Hooks say which module is running; this
// adds up the time, and tells the ledger whose the new allocations are. One thread at a time.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "record/recorder.hpp"
#include "store/records.hpp"

namespace stepscope::record {

/// Does nothing once it is finished, or its recorder is closed.
class ModuleScan {
 public:
  /// Scans the step under way. A module's id is its index in `names`; the first is for no module.
  ModuleScan(Recorder& recorder, const std::vector<std::string>& names);

  void enter(store::ModuleId module, bool in_backward);
  void add_shape(store::ModuleId module, store::TensorShape shape);
  /// Gives a live allocation to the module whose parameter it is, or is the gradient or state of.
  void assign(store::ModuleId module, std::uint64_t address);
  void finish();
  /// Ends it with no figures, since those of a part of the step would mislead.
  void abandon();

 private:
  [[nodiscard]] bool accepts(store::ModuleId module) const {
    return module < record_.modules.size() && recorder_.is_active();
  }

  Recorder& recorder_;
  store::ScannedModules record_;
  store::ModuleId current_ = store::kNoModule;
  bool in_backward_ = false;
  std::int64_t since_ns_ = 0;
};

}  // namespace stepscope::record
