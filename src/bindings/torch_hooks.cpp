#include "bindings/torch_hooks.hpp"

#include <nanobind/stl/vector.h>

#include <algorithm>

namespace stepscope::bindings {
namespace {

using record::Call;
using record::Outcome;

constexpr const char* kDataGap = "time.phases_s.data";
constexpr const char* kOptimizerGap = "time.phases_s.optimizer";

bool is_true(nb::handle value) {
  const int truth = PyObject_IsTrue(value.ptr());
  if (truth < 0) throw nb::python_error();
  return truth != 0;
}

nb::handle object_at(const void* address) { return static_cast<const PyObject*>(address); }
nb::tuple args_of(Call call) { return nb::borrow<nb::tuple>(object_at(call.arguments)); }
nb::dict kwargs_of(Call call) { return nb::borrow<nb::dict>(object_at(call.id)); }

/// An argument of a call, given by position or by name. None if it was not.
nb::object argument(Call call, std::size_t position, const char* name) {
  if (const nb::tuple args = args_of(call); position < args.size()) return args[position];
  return kwargs_of(call).get(name, nb::none());
}

/// A fused optimizer is called even when the gradients overflowed, and skips the update itself.
bool found_overflow(nb::handle optimizer) {
  static const nb::handle kDict = interned("__dict__");
  static const nb::handle kFoundInf = interned("found_inf");
  const nb::object stored = nb::getattr(optimizer, kDict, nb::none());
  if (!nb::isinstance<nb::dict>(stored)) return false;
  const nb::object flag = nb::borrow<nb::dict>(stored).get(kFoundInf, nb::none());
  return !flag.is_none() && is_true(flag.attr("is_cpu")) && is_true(flag);
}

}  // namespace

PythonCallbacks::PythonCallbacks(nb::handle from)
    : report(from.attr("report")),
      wraps_watched(from.attr("wraps_watched")),
      is_symbolic_pass(from.attr("is_symbolic_pass")),
      saw_exception(from.attr("saw_exception")),
      walk_models(from.attr("walk_models")),
      before_step(from.attr("before_step")),
      after_step(from.attr("after_step")),
      mend(from.attr("mend")),
      count_batch(from.attr("count_batch")),
      estimate_flops(from.attr("estimate_flops")),
      after_forward(from.attr("after_forward")),
      parameters(from.attr("parameters")),
      tag_gradients(from.attr("tag_gradients")),
      accepts_optimizer(from.attr("accepts_optimizer")),
      is_nested_step(from.attr("is_nested_step")),
      scan_forward(from.attr("scan_forward")),
      scan_backward(from.attr("scan_backward")),
      scan_optimizer(from.attr("scan_optimizer")),
      pause_scan(from.attr("pause_scan")),
      finish_scan(from.attr("finish_scan")),
      begin_profile(from.attr("begin_profile")),
      end_profile(from.attr("end_profile")) {}

TorchHooks::TorchHooks(record::Recorder& recorder, nb::handle callbacks, TensorReader& reader,
                       FlopEstimator& estimator, nb::object is_grad_enabled,
                       nb::tuple symbolic_signs)
    : recorder_(recorder),
      core_(recorder.hooks()),
      python_(callbacks),
      reader_(reader),
      estimator_(estimator),
      is_grad_enabled_(std::move(is_grad_enabled)),
      symbolic_signs_(std::move(symbolic_signs)) {}

/// Makes a fault in `hook` a gap named `what`. `report` raises again what is not ours.
template <class Hook>
void TorchHooks::guarded(const char* what, Hook hook) {
  try {
    if (recorder_.is_active()) hook();
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    python_.report(what, error.value());
  }
}

// A second exception can strike a wrapper as it handles the first, before it has called `end`. Once
// its frame is gone, nothing else refers to its keywords.
void TorchHooks::end_lost_call() {
  if (!open_call_.is_valid() || Py_REFCNT(open_call_.ptr()) > 1) return;
  const nb::object lost = std::move(open_call_);
  core_.end(lost.ptr(), Outcome::raised);
}

template <class Begin>
void TorchHooks::begin(const char* what, const nb::tuple& args, const nb::dict& kwargs,
                       Begin in_core) {
  guarded(what, [&] {
    if (core_.is_training_thread()) end_lost_call();
    const auto keep_if_open = [&] {
      if (core_.open_call() == kwargs.ptr()) open_call_ = kwargs;
    };
    try {
      in_core(Call{kwargs.ptr(), args.ptr()});
    } catch (...) {
      keep_if_open();
      throw;
    }
    keep_if_open();
  });
}

void TorchHooks::watch(nb::object layer, bool drops_first_label) {
  const nb::object module = layer();
  std::erase_if(layers_, [&module](const Layer& known) {
    return known.address == module.ptr() || known.reference().is_none();
  });
  layers_.push_back({module.ptr(), std::move(layer), drops_first_label});
}

const TorchHooks::Layer* TorchHooks::find_layer(nb::handle module) const {
  const auto found = std::ranges::find(layers_, module.ptr(), &Layer::address);
  // A later object may have the address of a watched one that is gone.
  return found != layers_.end() && found->reference().is(module) ? &*found : nullptr;
}

bool TorchHooks::is_symbolic_pass() const {
  for (const nb::handle sign : symbolic_signs_) {
    if (is_true(sign())) return is_true(python_.is_symbolic_pass());
  }
  return false;
}

void TorchHooks::begin_iter(const nb::tuple& args, const nb::dict& kwargs) {
  begin(kDataGap, args, kwargs, [this](Call call) { core_.begin_fetch(call, true); });
}

void TorchHooks::begin_fetch(const nb::tuple& args, const nb::dict& kwargs) {
  begin(kDataGap, args, kwargs, [this](Call call) { core_.begin_fetch(call, false); });
}

void TorchHooks::begin_unseen(const nb::tuple& args, const nb::dict& kwargs) {
  begin(kDataGap, args, kwargs, [this](Call call) { core_.begin_unseen(call); });
}

void TorchHooks::begin_forward(const nb::tuple& args, const nb::dict& kwargs) {
  static const nb::handle kTraining = interned("training");
  begin("time.phases_s.forward", args, kwargs, [&](Call call) {
    if (args.empty()) return;
    if (core_.open_call() != nullptr && core_.is_training_thread()) {
      if (core_.counts_inner_passes() && find_layer(args[0]) != nullptr &&
          is_true(is_grad_enabled_()) && !is_symbolic_pass()) {
        core_.begin_inner_forward(call);
      }
      return;
    }
    const nb::object module = args[0];
    if (timed_.size() > 1) begin_timing(module, call);
    if (find_layer(module) == nullptr && !is_true(python_.wraps_watched(module))) return;
    if (is_symbolic_pass()) return core_.begin_unseen(call);
    core_.begin_forward(call,
                        {is_true(nb::getattr(module, kTraining)), is_true(is_grad_enabled_())});
  });
}

void TorchHooks::begin_timing(nb::handle module, Call call) {
  if (!recorder_.is_active() || !core_.is_training_thread() || recorder_.steps().hooks_are_muted())
    return;
  for (std::size_t model = 0; model < timed_.size(); ++model) {
    for (const nb::handle layer : timed_[model].layers) {
      if (layer().is(module)) timed_call_ = {call.id, model, recorder_.steps().now_ns()};
    }
  }
}

std::vector<std::int64_t> TorchHooks::model_times_ns() const {
  std::vector<std::int64_t> times(timed_.size());
  std::ranges::transform(timed_, times.begin(), &Timed::ns);
  return times;
}

void TorchHooks::begin_backward(const nb::tuple& args, const nb::dict& kwargs) {
  begin("time.phases_s.backward", args, kwargs, [this](Call call) { core_.begin_backward(call); });
}

void TorchHooks::begin_scaled_step(const nb::tuple& args, const nb::dict& kwargs) {
  begin(kOptimizerGap, args, kwargs,
        [this](Call call) { core_.begin_scaled_step(call, argument(call, 1, "optimizer").ptr()); });
}

void TorchHooks::end(nb::handle kwargs, nb::handle error) {
  guarded("time.phases_s", [&] {
    if (timed_call_.id == kwargs.ptr() && recorder_.is_active()) {
      const TimedCall call = std::exchange(timed_call_, {});
      if (recorder_.steps().is_in_step_phase())
        timed_[call.model].ns += recorder_.steps().now_ns() - call.begin_ns;
    }
    const bool is_open = open_call_.is(kwargs);
    Outcome outcome = Outcome::returned;
    if (!error.is_none()) {
      const bool stops = PyErr_GivenExceptionMatches(error.ptr(), PyExc_StopIteration) != 0;
      outcome = stops ? Outcome::exhausted : Outcome::raised;
    }
    // First, since the error may say that the device must not be touched.
    if (is_open && outcome == Outcome::raised) python_.saw_exception(error);
    if (is_open) open_call_.reset();
    core_.end(kwargs.ptr(), outcome);
  });
}

void TorchHooks::begin_optimizer(nb::handle optimizer) {
  guarded(kOptimizerGap, [&] {
    if (core_.is_training_thread()) end_lost_call();
    core_.begin_optimizer(optimizer.ptr());
  });
}

void TorchHooks::end_optimizer(nb::handle optimizer) {
  guarded(kOptimizerGap, [&] {
    if (core_.is_training_thread()) core_.end_optimizer(optimizer.ptr(), found_overflow(optimizer));
  });
}

bool TorchHooks::count_batch(Call forward) {
  const nb::tuple args = args_of(forward);
  const nb::dict kwargs = kwargs_of(forward);
  const Layer* layer = find_layer(args[0]);
  const bool is_by_name = args.size() == 1 && kwargs.size() > 1;
  const bool is_counted = layer != nullptr && is_by_name && !counts_in_python &&
                          reader_.count_padded_batch(kwargs, layer->drops_first_label);
  if (is_counted && estimator_.estimate(args[0])) return false;
  (is_counted ? python_.estimate_flops : python_.count_batch)(args, kwargs);
  return true;
}

void TorchHooks::tag_gradients() {
  static const nb::handle kGroups = interned("param_groups");
  static const nb::handle kParameters = interned("params");
  guarded("memory", [this] {
    std::vector<nb::object> unusual;
    bool has_optimizer = false;
    const nb::list references = optimizers;  // A callback may assign another list.
    for (const nb::handle reference : references) {
      const nb::object optimizer = reference();
      if (optimizer.is_none()) continue;
      has_optimizer = true;
      for (const nb::handle group : nb::getattr(optimizer, kGroups)) {
        reader_.tag_gradients(nb::object(group[kParameters]), unusual);
      }
    }
    if (!has_optimizer) {
      const nb::object parameters = python_.parameters();
      if (!parameters.is_none()) reader_.tag_gradients(parameters, unusual);
    }
    if (!unusual.empty()) python_.tag_gradients(unusual);
  });
}

bool TorchHooks::is_ours(const void* optimizer) {
  const nb::handle object = object_at(optimizer);
  if (object.is_none()) return false;
  for (const nb::handle reference : given_optimizers) {
    if (reference().is(object)) return true;
  }
  return is_true(python_.accepts_optimizer(object));
}

bool TorchHooks::trains_beside(const void* optimizer) {
  return std::any_of(optimizers.begin(), optimizers.end(),
                     [optimizer](nb::handle reference) { return reference().ptr() == optimizer; });
}

bool TorchHooks::is_nested_step() { return is_true(python_.is_nested_step()); }

bool TorchHooks::scan_forward(Call forward) {
  return is_true(python_.scan_forward(args_of(forward)[0]));
}

void TorchHooks::scan_backward(Call backward) {
  python_.scan_backward(argument(backward, 0, "tensors"));
}

}  // namespace stepscope::bindings
