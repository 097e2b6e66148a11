// What Python's wrappers and `with` blocks call. Each call is one step of the interpreter, so no
// signal handler runs between its parts.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/torch_hooks.hpp"

namespace stepscope::bindings {
namespace {

using record::Recorder;

/// Passes each call that the process's one set of wrappers sees to every run that listens.
class Listeners {
 public:
  void add(std::shared_ptr<TorchHooks> hooks) {
    remove(*hooks);
    all_.push_back(std::move(hooks));
  }
  void remove(const TorchHooks& hooks) {
    std::erase_if(all_, [&hooks](const auto& known) { return known.get() == &hooks; });
  }
  [[nodiscard]] bool is_empty() const { return all_.empty() && trigger.is_none(); }

  template <auto kHook, class... Arguments>
  void tell(Arguments... arguments) {
    // By index and with a copy, since a callback may close a run.
    for (std::size_t i = 0; i < all_.size(); ++i) {
      const std::shared_ptr<TorchHooks> hooks = all_[i];
      ((*hooks).*kHook)(arguments...);
    }
  }

  template <auto kHook>
  void begin(const nb::tuple& args, const nb::dict& kwargs) {
    fire();
    tell<kHook, const nb::tuple&, const nb::dict&>(args, kwargs);
  }

  void end(nb::handle kwargs, nb::handle error) {
    tell<&TorchHooks::end>(kwargs, error);
    fire();
  }

  nb::object trigger = nb::none();  ///< May start a run, which then sees the call.

 private:
  void fire() const {
    if (const nb::object held = trigger; !held.is_none()) held();
  }

  std::vector<std::shared_ptr<TorchHooks>> all_;
};

/// A phase or a step. It serves a `with` statement, and a wrapper as its `begin` and `end`.
class Scope {
 public:
  explicit Scope(Recorder& recorder) : recorder_(recorder) {}
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  virtual ~Scope() = default;

  void begin(const void* call) {
    const std::size_t depth = entries_.size();
    entries_.push_back({call, false});
    try {
      if (recorder_.is_active()) enter(entries_[depth].is_entered);
    } catch (...) {  // A `with` statement leaves only what it has entered.
      end(call, /*raised=*/true);
      throw;
    }
  }

  void end(const void* call, bool raised) {
    const auto found = std::ranges::find(entries_.rbegin(), entries_.rend(), call, &Entry::call);
    if (found == entries_.rend()) return;
    const bool is_entered = found->is_entered;
    entries_.erase(std::next(found).base());
    if (is_entered) leave(raised);
  }

 protected:
  /// Sets `is_entered` before it does anything that `leave` must undo.
  virtual void enter(bool& is_entered) = 0;
  virtual void leave(bool raised) = 0;

  Recorder& recorder_;

 private:
  struct Entry {
    const void* call;
    bool is_entered;
  };

  std::vector<Entry> entries_;
};

class PhaseScope : public Scope {
 public:
  PhaseScope(Recorder& recorder, std::string name, bool in_step)
      : Scope(recorder), name_(std::move(name)), in_step_(in_step) {}

  /// Then it is not entered inside an evaluation or a checkpoint.
  bool is_training_only = false;

 private:
  void enter(bool& is_entered) override {
    // Phases divide the training thread's time. Another thread's work runs beside it.
    is_entered = recorder_.hooks().is_training_thread() &&
                 !(is_training_only && recorder_.steps().hooks_are_muted());
    if (is_entered) recorder_.push_phase(name_, in_step_);
  }

  void leave(bool raised) override {
    if (recorder_.is_active()) recorder_.pop_phase(raised);
  }

  std::string name_;
  bool in_step_;
};

/// A run has one, so that a step inside a step is part of it.
class StepScope : public Scope {
 public:
  using Scope::Scope;

 private:
  void enter(bool& is_entered) override {
    is_entered = !std::exchange(is_open_, true);
    if (is_entered) recorder_.hooks().begin_step();
  }

  void leave(bool raised) override {
    is_open_ = false;
    raised ? recorder_.hooks().abandon_step() : recorder_.hooks().end_step({});
  }

  bool is_open_ = false;
};

void bind_scopes(nb::module_& module) {
  const auto optional = nb::arg().none();
  nb::class_<Scope>(module, "Scope")
      .def("__enter__", [](Scope& self) { self.begin(nullptr); })
      .def(
          "__exit__",
          [](Scope& self, nb::handle kind, nb::handle, nb::handle) {
            self.end(nullptr, !kind.is_none());
          },
          optional, optional, optional)
      .def("begin", [](Scope& self, nb::handle, nb::handle kwargs) { self.begin(kwargs.ptr()); })
      .def(
          "end",
          [](Scope& self, nb::handle kwargs, nb::handle error) {
            self.end(kwargs.ptr(), !error.is_none());
          },
          nb::arg(), optional);
  nb::class_<PhaseScope, Scope>(module, "PhaseScope")
      .def(nb::init<Recorder&, std::string, bool>(), nb::keep_alive<1, 2>())
      .def_rw("is_training_only", &PhaseScope::is_training_only);
  nb::class_<StepScope, Scope>(module, "StepScope")
      .def(nb::init<Recorder&>(), nb::keep_alive<1, 2>());
}

void bind_listeners(nb::module_& module) {
  nb::class_<Listeners>(module, "Listeners")
      .def(nb::init<>())
      .def("add", &Listeners::add)
      .def("remove", &Listeners::remove)
      .def("is_empty", &Listeners::is_empty)
      .def_rw("trigger", &Listeners::trigger, nb::for_setter(nb::arg().none()))
      .def("begin_iter", &Listeners::begin<&TorchHooks::begin_iter>)
      .def("begin_fetch", &Listeners::begin<&TorchHooks::begin_fetch>)
      .def("begin_forward", &Listeners::begin<&TorchHooks::begin_forward>)
      .def("begin_backward", &Listeners::begin<&TorchHooks::begin_backward>)
      .def("begin_scaled_step", &Listeners::begin<&TorchHooks::begin_scaled_step>)
      .def("begin_unseen", &Listeners::begin<&TorchHooks::begin_unseen>)
      .def("end", &Listeners::end, nb::arg(), nb::arg().none())
      .def("begin_optimizer", &Listeners::tell<&TorchHooks::begin_optimizer, nb::handle>)
      .def("end_optimizer", &Listeners::tell<&TorchHooks::end_optimizer, nb::handle>);
}

}  // namespace

void bind_hooks(nb::module_& module, RecorderClass& recorder) {
  using record::StepHooks;
  bind_scopes(module);
  nb::class_<TorchHooks>(module, "TorchHooks")
      .def("watch", &TorchHooks::watch)
      .def("time_model", &TorchHooks::time_model)
      .def("model_times_ns", &TorchHooks::model_times_ns)
      .def_rw("counts_in_python", &TorchHooks::counts_in_python)
      .def_rw("optimizers", &TorchHooks::optimizers)
      .def_rw("given_optimizers", &TorchHooks::given_optimizers);
  bind_listeners(module);
  nb::class_<StepHooks>(module, "StepHooks")
      .def("request_walk", &StepHooks::request_walk)
      .def("report_every_step", &StepHooks::report_every_step)
      .def("claim_thread", &StepHooks::claim_thread)
      .def("is_training_thread", &StepHooks::is_training_thread)
      .def("is_in_backward", &StepHooks::is_in_backward)
      .def_prop_ro("training_thread", &StepHooks::training_thread)
      .def_prop_ro("backward_passes", &StepHooks::backward_passes)
      .def("begin_step", &StepHooks::begin_step)
      .def("end_step", &StepHooks::end_step, nb::arg().none())
      .def("explain_unseen_phases", &StepHooks::explain_unseen_phases);
  recorder.def_prop_ro("hooks", &Recorder::hooks)
      .def("connect", [](Recorder& self, nb::handle callbacks, TensorReader& reader,
                         FlopEstimator& estimator, nb::object is_grad_enabled, nb::tuple signs) {
        auto hooks = std::make_shared<TorchHooks>(self, callbacks, reader, estimator,
                                                  std::move(is_grad_enabled), std::move(signs));
        self.hooks().connect(hooks);
        return hooks;
      });
}

}  // namespace stepscope::bindings
