// The observers of torch's calls, and the phases and steps of `with` blocks. No signal handler runs
// between the parts of one of their methods, unless it calls back into Python.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/training/torch_hooks.hpp"

namespace stepscope::bindings {
namespace {

using record::Recorder;

/// Passes each call that the process's one set of wrappers sees to every run that listens.
class Listeners {
 public:
  using Hook = void (TorchHooks::*)(const Arguments&);

  /// `compiling` is the place of torch's flag of that meaning. Nothing is told while it is set.
  explicit Listeners(const nb::tuple& compiling) : compiling_(compiling) {}

  void add(std::shared_ptr<TorchHooks> hooks) {
    remove(*hooks);
    all_.push_back(std::move(hooks));
  }
  void remove(const TorchHooks& hooks) {
    std::erase_if(all_, [&hooks](const auto& known) { return known.get() == &hooks; });
  }
  [[nodiscard]] bool is_empty() const { return all_.empty() && trigger.is_none(); }

  void begin(Hook hook, const Arguments& call, bool fires) {
    if (compiling_.is_set()) return;
    if (fires) fire();
    for_each([&](TorchHooks& hooks) { (hooks.*hook)(call); });
  }

  void end(const Arguments& call, nb::handle error) {
    for_each([&](TorchHooks& hooks) { hooks.end(call, error); });
    if (!trigger.is_none() && !compiling_.is_set()) fire();
  }

  nb::object trigger = nb::none();  ///< May start a run, which then sees the call.

 private:
  /// One run's exception does not keep the next from hearing of the call, least of all of its end.
  template <class Tell>
  void for_each(Tell tell, std::size_t first = 0) {
    // By index and with a copy, since a callback may close a run.
    for (std::size_t i = first; i < all_.size(); ++i) {
      const std::shared_ptr<TorchHooks> hooks = all_[i];
      try {
        tell(*hooks);
      } catch (const nb::python_error&) {
        for_each(tell, i < all_.size() && all_[i] == hooks ? i + 1 : i);
        throw;
      }
    }
  }

  void fire() const {
    if (const nb::object held = trigger; !held.is_none()) held();
  }

  std::vector<std::shared_ptr<TorchHooks>> all_;
  Variable compiling_;
};

/// One kind of call. It is wrapped, unless torch has a hook for it.
class Announcer : public Observer {
 public:
  Announcer(Listeners& listeners, Listeners::Hook hook, bool is_wrapped)
      : listeners_(listeners), hook_(hook), is_wrapped_(is_wrapped) {}

  void begin(const Arguments& call) override { listeners_.begin(hook_, call, is_wrapped_); }
  void end(const Arguments& call, nb::handle error) override {
    if (is_wrapped_) listeners_.end(call, error);
  }

 private:
  Listeners& listeners_;
  Listeners::Hook hook_;
  bool is_wrapped_;
};

/// A phase or a step. It serves a `with` statement, or a wrapper.
class Scope : public Observer {
 public:
  explicit Scope(Recorder& recorder) : recorder_(recorder) {}

  void begin(const Arguments& call) override { open(&call); }
  void end(const Arguments& call, nb::handle error) override { close(&call, error.is_valid()); }

  void open(const void* call) {
    const std::size_t depth = entries_.size();
    entries_.push_back({call, false});
    try {
      if (recorder_.is_active()) enter(entries_[depth].is_entered);
    } catch (const std::exception&) {  // A `with` statement leaves only what it has entered.
      close(call, /*raised=*/true);
      throw;
    }
  }

  void close(const void* call, bool raised) {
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

/// `run.phase`. A name that is not plain text goes to `otherwise`.
nb::object phase_maker(nb::handle recorder, nb::object otherwise) {
  const auto make = [owner = nb::borrow(recorder), otherwise = std::move(otherwise)](
                        nb::handle name, nb::handle in_step) {
    const std::optional<std::string_view> text = text_of(name);
    if (!text || !PyBool_Check(in_step.ptr())) return otherwise(name, nb::arg("in_step") = in_step);
    return nb::type<PhaseScope>()(owner, name, in_step);
  };
  return nb::cpp_function(make, nb::arg("name").none(), nb::kw_only(),
                          nb::arg("in_step").none() = false);
}

void bind_scopes(nb::module_& module) {
  const auto optional = nb::arg().none();
  nb::class_<Scope, Observer>(module, "Scope")
      .def("__enter__", [](Scope& self) { self.open(nullptr); })
      .def(
          "__exit__",
          [](Scope& self, nb::handle kind, nb::handle, nb::handle) {
            self.close(nullptr, !kind.is_none());
          },
          optional, optional, optional);
  module.def("phase_maker", phase_maker);
  nb::class_<PhaseScope, Scope>(module, "PhaseScope")
      .def(nb::init<Recorder&, std::string, bool>(), nb::keep_alive<1, 2>())
      .def_rw("is_training_only", &PhaseScope::is_training_only);
  nb::class_<StepScope, Scope>(module, "StepScope")
      .def(nb::init<Recorder&>(), nb::keep_alive<1, 2>());
}

void bind_listeners(nb::module_& module) {
  const nb::class_<Announcer, Observer> announcer(module, "Announcer");
  nb::class_<Listeners> listeners(module, "Listeners");
  listeners.def(nb::init<nb::tuple>())
      .def("add", &Listeners::add)
      .def("remove", &Listeners::remove)
      .def("is_empty", &Listeners::is_empty)
      .def_rw("trigger", &Listeners::trigger, nb::for_setter(nb::arg().none()));
  const auto add = [&listeners](const char* name, Listeners::Hook hook, bool is_wrapped) {
    listeners.def(
        name, [=](Listeners& self) { return new Announcer(self, hook, is_wrapped); },
        nb::rv_policy::take_ownership, nb::keep_alive<0, 1>());
  };
  add("iter", &TorchHooks::begin_iter, true);
  add("next", &TorchHooks::begin_next, true);
  add("fetch", &TorchHooks::begin_fetch, true);
  add("forward", &TorchHooks::begin_forward, true);
  add("backward", &TorchHooks::begin_backward, true);
  add("grad", &TorchHooks::begin_grad, true);
  add("scaled_step", &TorchHooks::begin_scaled_step, true);
  add("unseen", &TorchHooks::begin_unseen, true);
  add("before_optimizer", &TorchHooks::begin_optimizer, false);
  add("after_optimizer", &TorchHooks::end_optimizer, false);
}

}  // namespace

void bind_hooks(nb::module_& module, RecorderClass& recorder) {
  using record::StepHooks;
  bind_scopes(module);
  nb::class_<TorchHooks>(module, "TorchHooks")
      .def("watch", &TorchHooks::watch, nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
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
                         FlopEstimator& estimator, nb::object is_grad_enabled, nb::tuple signs,
                         const nb::tuple& fx_flag, nb::tuple wrapper_types) {
        auto hooks = std::make_shared<TorchHooks>(
            self, callbacks, reader, estimator, std::move(is_grad_enabled),
            TracerSigns(std::move(signs), fx_flag), std::move(wrapper_types));
        if (self.is_active())
          hooks->loader_workers =
              self.sources().start<record::LoaderWorkers>(self.clock(), self.journal());
        self.hooks().connect(hooks);
        return hooks;
      });
}

}  // namespace stepscope::bindings
