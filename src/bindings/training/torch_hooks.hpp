// Turns the calls that the wrappers of _torch/hooks.py see into those of the core's StepHooks, and
// that one's callbacks into Python's.
#pragma once

#include <vector>

#include "bindings/training/flop_estimator.hpp"
#include "bindings/training/tensor_reader.hpp"
#include "bindings/training/tracer_signs.hpp"
#include "record/sources/code/loader_workers.hpp"

namespace stepscope::bindings {

/// The methods of the same names of `Watcher`, in _torch/watcher.py.
struct PythonCallbacks {
  explicit PythonCallbacks(nb::handle from);

  nb::object report, follow_wrapper, is_symbolic_pass, saw_exception;
  nb::object walk_models, before_step, after_step, mend;
  nb::object count_batch, estimate_flops, after_forward, parameters, tag_gradients;
  nb::object accepts_optimizer, is_nested_step;
  nb::object scan_forward, scan_backward, scan_optimizer, pause_scan, finish_scan;
  nb::object begin_profile, end_profile;
};

class TorchHooks : public record::HookCallbacks {
 public:
  /// A module of one of the `wrapper_types` may hold a watched model.
  TorchHooks(record::Recorder& recorder, nb::handle callbacks, TensorReader& reader,
             FlopEstimator& estimator, nb::object is_grad_enabled, TracerSigns tracer_signs,
             nb::tuple wrapper_types);

  /// `layer` is a weak reference, and `names` are those of the arguments that it takes by position.
  void watch(nb::object layer, std::vector<std::string> names, bool drops_first_label,
             std::optional<std::int64_t> pad_id);

  /// From now on, times the calls of a model, which need not be watched. `layers` are weak
  /// references to it and to its wrappers.
  void time_model(nb::list layers) { timed_.push_back({std::move(layers)}); }
  /// In the order of `time_model`: the host's time in their calls, inside steps.
  [[nodiscard]] std::vector<std::int64_t> model_times_ns() const;

  void begin_iter(const Arguments& call);
  /// Of a loader's iterator. `begin_fetch` is for a framework's own function.
  void begin_next(const Arguments& call);
  void begin_fetch(const Arguments& call);
  void begin_forward(const Arguments& call);
  void begin_backward(const Arguments& call);
  void begin_grad(const Arguments& call);
  void begin_scaled_step(const Arguments& call);
  void begin_unseen(const Arguments& call);
  void end(const Arguments& call, nb::handle error);
  // torch's two hooks around an optimizer's step.
  void begin_optimizer(const Arguments& call);
  void end_optimizer(const Arguments& call);

  bool counts_in_python = false;  ///< An adapter has a say in every batch.
  nb::list optimizers;            ///< Weak references to all that train a watched model,
  nb::list given_optimizers;      ///< and to those that came with one.
  std::shared_ptr<record::LoaderWorkers> loader_workers;

 private:
  struct Layer {
    const void* address;
    nb::object reference;
    std::vector<std::string> names;
    record::Conventions conventions;
  };

  struct Timed {
    nb::list layers;
    std::int64_t ns = 0;
  };
  struct TimedCall {
    const void* id = nullptr;
    std::size_t model = 0;
    std::int64_t begin_ns = 0;
  };

  void begin_timing(nb::handle module, record::Call call);
  void walk_models() override { python_.walk_models(); }
  void before_step() override { python_.before_step(); }
  void after_step() override { python_.after_step(); }
  bool count_batch(record::Call forward) override;
  void after_forward(bool raised) override { python_.after_forward(raised); }
  void tag_gradients() override;
  bool is_ours(const void* optimizer) override;
  bool trains_beside(const void* optimizer) override;
  bool is_nested_step() override;
  bool scan_forward(record::Call forward) override;
  void scan_backward(record::Call backward) override;
  void scan_optimizer() override { python_.scan_optimizer(); }
  void pause_scan() override { python_.pause_scan(); }
  void finish_scan() override { python_.finish_scan(); }
  void begin_profile() override { python_.begin_profile(); }
  void end_profile() override { python_.end_profile(); }
  void mend() override { python_.mend(); }

  template <class Hook>
  void guarded(const char* what, Hook hook);
  bool wraps_watched(nb::handle module);
  void notice_workers(nb::handle iterator);
  [[nodiscard]] const Layer* find_layer(nb::handle module) const;
  bool is_symbolic_pass();

  record::Recorder& recorder_;
  record::StepHooks& core_;
  PythonCallbacks python_;
  TensorReader& reader_;
  FlopEstimator& estimator_;
  nb::object is_grad_enabled_;
  TracerSigns tracer_signs_;
  nb::tuple wrapper_types_;
  std::vector<Layer> layers_;
  std::vector<Timed> timed_;
  TimedCall timed_call_;
  const PyTypeObject* iterator_type_ = nullptr;  ///< That of the last fetch,
  bool iterator_has_workers_ = false;            ///< and what its name says.
};

}  // namespace stepscope::bindings
