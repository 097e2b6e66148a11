// What the hooks need from the code that can look at the user's objects.
#pragma once

namespace stepscope::record {

/// One call of a hooked function. Both members mean something only to the adapter.
struct Call {
  const void* id = nullptr;  ///< Differs from that of any other call that is under way.
  const void* arguments = nullptr;
};

/// Each may run the user's signal handlers, and so may throw, or close the run. As they stand they
/// do nothing, which suits a run that watches no model.
class HookCallbacks {
 public:
  virtual ~HookCallbacks() = default;

  /// Finds the models' tensors, devices and parallelism anew.
  virtual void walk_models() {}
  /// For a step's work that only the adapter can do. See `StepHooks::report_every_step`.
  virtual void before_step() {}
  virtual void after_step() {}

  /// Counts the batch of a pass. True if `after_forward` must follow.
  virtual bool count_batch(Call /*forward*/) { return false; }
  virtual void after_forward(bool /*raised*/) {}
  /// Tells the ledger which allocations are gradients.
  virtual void tag_gradients() {}

  /// Whether the step of an optimizer is a step of the watched models.
  virtual bool is_ours(const void* /*optimizer*/) { return false; }
  /// For one that is not: whether it trains a watched model all the same, beside the one that is.
  virtual bool trains_beside(const void* /*optimizer*/) { return false; }
  /// Whether the optimizer's step that begins now was called by another.
  virtual bool is_nested_step() { return false; }

  // A step that is scanned by module.
  /// False if the step cannot be scanned.
  virtual bool scan_forward(Call /*forward*/) { return false; }
  virtual void scan_backward(Call /*backward*/) {}
  virtual void scan_optimizer() {}
  virtual void pause_scan() {}
  virtual void finish_scan() {}

  /// A step that is to be profiled begins, and is complete.
  virtual void begin_profile() {}
  virtual void end_profile() {}

  /// An exception cut a callback short. Takes off whatever it may have left in place.
  virtual void mend() {}
};

}  // namespace stepscope::record
