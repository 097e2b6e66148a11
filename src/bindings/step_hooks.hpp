// What the hooks on torch do in every step. Python is cold by the time that a hook runs, and then
// costs several times as much as this.
//
// For what is rare, such as a walk of the model, a scanned step or an unusual batch, it calls the
// Watcher in _torch/watcher.py, whose methods are guarded. The GIL protects all state.
#pragma once

#include <optional>
#include <vector>

#include "bindings/batch_pricer.hpp"
#include "bindings/bindings.hpp"
#include "bindings/tensor_reader.hpp"

namespace stepscope::bindings {

class StepHooks {
 public:
  /// `waiting` is the list of values that are on their way from a device.
  StepHooks(record::Recorder& recorder, nb::handle watcher, TensorReader& reader,
            BatchPricer& pricer, nb::object is_grad_enabled, nb::object waiting);

  /// A layer is known by its address, until `forget`.
  void watch(nb::handle layer, bool drops_first_label);
  void forget(std::uintptr_t address);
  void use_explicit_steps();
  void close() { is_busy = is_closed = true; }

  // Each `begin` says whether its `end` is to be called, with the exception or None.
  bool fetch_begin(bool makes_iterator);
  void fetch_end(nb::handle error);
  bool forward_begin(const nb::tuple& args, const nb::dict& kwargs);
  void forward_end(nb::handle error);
  bool backward_begin(const nb::tuple& args, const nb::dict& kwargs);
  void backward_end(nb::handle error);
  void optimizer_begin(nb::handle optimizer);
  void optimizer_end(nb::handle optimizer);
  bool scaler_begin(const nb::tuple& args, const nb::dict& kwargs);
  void scaler_end(nb::handle error);

  void begin_step();
  void end_step(std::optional<std::int64_t> number);

  /// Makes a fault in `hook` a gap named `what`.
  template <class Hook>
  auto guarded(const char* what, Hook hook) -> decltype(hook()) {
    const bool was_busy = is_busy;
    try {
      if (recorder_.is_active()) return hook();
    } catch (const nb::python_error& error) {
      is_busy &= was_busy || is_closed;  // A `begin` that fails gets no `end`.
      if (!error.matches(PyExc_Exception)) throw;
      ask("report", what, error.value());
    }
    return decltype(hook())();
  }

  // The Watcher shares these.
  bool is_busy =
      false;  ///< Inside a forward, backward or fetch: calls nested in it are part of it.
  bool is_closed = false;
  bool has_explicit_steps = false;
  bool saw_forward = false;
  bool needs_seed = true;
  bool is_scanning = false;
  bool counts_in_python = false;  ///< An adapter has a say in every batch.
  bool steps_in_python = false;   ///< The Watcher has work before and after every step.
  nb::list optimizers;            ///< Weak references to all that train a watched model,
  nb::list given_optimizers;      ///< and to those that came with one.

 private:
  struct Layer {
    std::uintptr_t address;
    bool drops_first_label;
  };

  /// None once the Watcher is gone.
  template <class... Arguments>
  nb::object ask(const char* method, Arguments&&... arguments) {
    const nb::object watcher = watcher_();
    return watcher.is_none() ? watcher
                             : watcher.attr(method)(std::forward<Arguments>(arguments)...);
  }

  /// Python may have closed the run since the hook began.
  record::StepClock* clock() { return recorder_.is_active() ? &recorder_.steps() : nullptr; }

  void leave(nb::handle error);
  void count_batch(const std::optional<Layer>& layer, const nb::tuple& args,
                   const nb::dict& kwargs);
  void tag_gradients();
  bool is_ours(nb::handle optimizer);
  void complete(bool skipped);
  void before_step();
  bool wants_seed(std::int64_t step);
  void before_step_ends();
  void after_step();

  record::Recorder& recorder_;
  nb::weakref watcher_;
  TensorReader& reader_;
  BatchPricer& pricer_;
  nb::object is_grad_enabled_;
  nb::object waiting_;
  std::vector<Layer> layers_;

  bool tells_forward_end_ = false;
  int backwards_ = 0;   ///< In this step.
  int step_depth_ = 0;  ///< An optimizer's `step` may call another, or its base class's.
  const PyObject* stepping_ = nullptr;  ///< The outermost.
  bool scaler_skipped_ = false;
  std::uint64_t parameters_freed_ = 0;
  std::int64_t seed_until_step_;
};

}  // namespace stepscope::bindings
