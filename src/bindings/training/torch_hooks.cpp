#include "bindings/training/torch_hooks.hpp"

#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>

namespace stepscope::bindings {
namespace {

using record::Call;
using record::Outcome;

constexpr const char* kDataGap = "time.phases_s.data";
constexpr const char* kBackwardGap = "time.phases_s.backward";
constexpr const char* kOptimizerGap = "time.phases_s.optimizer";

nb::handle object_at(const void* address) { return static_cast<const PyObject*>(address); }
Call call_of(const Arguments& arguments) { return {&arguments, &arguments}; }
const Arguments& arguments_of(Call call) { return *static_cast<const Arguments*>(call.arguments); }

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
      follow_wrapper(from.attr("follow_wrapper")),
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
                       TracerSigns tracer_signs, nb::tuple wrapper_types)
    : recorder_(recorder),
      core_(recorder.hooks()),
      python_(callbacks),
      reader_(reader),
      estimator_(estimator),
      is_grad_enabled_(std::move(is_grad_enabled)),
      tracer_signs_(std::move(tracer_signs)),
      wrapper_types_(std::move(wrapper_types)) {}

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

void TorchHooks::watch(nb::object layer, std::vector<std::string> names, bool drops_first_label,
                       std::optional<std::int64_t> pad_id) {
  const nb::object module = layer();
  std::erase_if(layers_, [&module](const Layer& known) {
    return known.address == module.ptr() || known.reference().is_none();
  });
  layers_.push_back(
      {module.ptr(), std::move(layer), std::move(names), {drops_first_label, pad_id}});
}

const TorchHooks::Layer* TorchHooks::find_layer(nb::handle module) const {
  const auto found = std::ranges::find(layers_, module.ptr(), &Layer::address);
  // A later object may have the address of a watched one that is gone.
  return found != layers_.end() && referent(found->reference).is(module) ? &*found : nullptr;
}

bool TorchHooks::is_symbolic_pass() {
  return tracer_signs_.any() && is_true(python_.is_symbolic_pass());
}

bool TorchHooks::wraps_watched(nb::handle module) {
  const auto is_one = [module](nb::handle type) {
    return PyObject_TypeCheck(module.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr())) != 0;
  };
  return std::any_of(wrapper_types_.begin(), wrapper_types_.end(), is_one) &&
         is_true(python_.follow_wrapper(module));
}

// torch's and torchdata's iterators that have worker processes say so in their names.
void TorchHooks::notice_workers(nb::handle iterator) {
  if (const PyTypeObject* type = Py_TYPE(iterator.ptr()); type != iterator_type_) {
    iterator_type_ = type;
    iterator_has_workers_ = false;
    for (; type != nullptr; type = type->tp_base) {
      iterator_has_workers_ |= std::strstr(type->tp_name, "MultiProcessing") != nullptr;
    }
  }
  if (iterator_has_workers_ && loader_workers) loader_workers->expect();
}

void TorchHooks::begin_iter(const Arguments& call) {
  guarded(kDataGap, [&] { core_.begin_fetch(call_of(call), true); });
}

void TorchHooks::begin_next(const Arguments& call) {
  if (!call.positional.empty()) notice_workers(call.positional[0]);
  begin_fetch(call);
}

void TorchHooks::begin_fetch(const Arguments& call) {
  guarded(kDataGap, [&] { core_.begin_fetch(call_of(call), false); });
}

void TorchHooks::begin_unseen(const Arguments& call) {
  guarded(kDataGap, [&] { core_.begin_unseen(call_of(call)); });
}

void TorchHooks::begin_forward(const Arguments& arguments) {
  static const nb::handle kTraining = interned("training");
  if (arguments.positional.empty()) return;
  guarded("time.phases_s.forward", [&] {
    const Call call = call_of(arguments);
    const nb::handle module = arguments.positional[0];
    if (core_.open_call() != nullptr && core_.is_training_thread()) {
      if (core_.counts_inner_passes() && find_layer(module) != nullptr &&
          is_true(is_grad_enabled_()) && !is_symbolic_pass()) {
        core_.begin_inner_forward(call);
      }
      return;
    }
    if (timed_.size() > 1) begin_timing(module, call);
    if (find_layer(module) == nullptr && !wraps_watched(module)) return;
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
      if (referent(layer).is(module)) timed_call_ = {call.id, model, recorder_.steps().now_ns()};
    }
  }
}

std::vector<std::int64_t> TorchHooks::model_times_ns() const {
  std::vector<std::int64_t> times(timed_.size());
  std::ranges::transform(timed_, times.begin(), &Timed::ns);
  return times;
}

void TorchHooks::begin_backward(const Arguments& call) {
  guarded(kBackwardGap, [&] { core_.begin_backward(call_of(call)); });
}

// Gradients that keep a graph of their own, as for a penalty, are a part of the loss.
void TorchHooks::begin_grad(const Arguments& call) {
  guarded(kBackwardGap, [&] {
    if (!is_true(call.find(4, "create_graph"))) core_.begin_backward(call_of(call));
  });
}

void TorchHooks::begin_scaled_step(const Arguments& call) {
  guarded(kOptimizerGap,
          [&] { core_.begin_scaled_step(call_of(call), call.find(1, "optimizer").ptr()); });
}

void TorchHooks::end(const Arguments& call, nb::handle error) {
  guarded("time.phases_s", [&] {
    if (timed_call_.id == &call) {
      const TimedCall timed = std::exchange(timed_call_, {});
      if (recorder_.steps().is_in_step_phase())
        timed_[timed.model].ns += recorder_.steps().now_ns() - timed.begin_ns;
    }
    Outcome outcome = Outcome::returned;
    if (error.is_valid()) {
      const bool stops = PyErr_GivenExceptionMatches(error.ptr(), PyExc_StopIteration) != 0;
      outcome = stops ? Outcome::exhausted : Outcome::raised;
    }
    try {
      // First, since the error may say that the device must not be touched.
      if (outcome == Outcome::raised && core_.open_call() == &call) python_.saw_exception(error);
    } catch (const nb::python_error&) {  // A signal handler's. The call is over all the same.
      core_.end(&call, outcome);
      throw;
    }
    core_.end(&call, outcome);
  });
}

void TorchHooks::begin_optimizer(const Arguments& call) {
  guarded(kOptimizerGap, [&] { core_.begin_optimizer(call.find(0, "optimizer").ptr()); });
}

void TorchHooks::end_optimizer(const Arguments& call) {
  guarded(kOptimizerGap, [&] {
    const nb::handle optimizer = call.find(0, "optimizer");
    if (core_.is_training_thread()) core_.end_optimizer(optimizer.ptr(), found_overflow(optimizer));
  });
}

bool TorchHooks::count_batch(Call forward) {
  const Arguments& call = arguments_of(forward);
  const Layer* layer = find_layer(call.positional[0]);
  const bool is_counted = layer != nullptr && !counts_in_python &&
                          reader_.count_call(call, layer->names, layer->conventions);
  if (is_counted && estimator_.estimate(call.positional[0])) return false;
  (is_counted ? python_.estimate_flops : python_.count_batch)(call.args(), call.kwargs());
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
      const nb::object optimizer = referent(reference);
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
    if (referent(reference).is(object)) return true;
  }
  return is_true(python_.accepts_optimizer(object));
}

bool TorchHooks::trains_beside(const void* optimizer) {
  return std::any_of(optimizers.begin(), optimizers.end(), [optimizer](nb::handle reference) {
    return referent(reference).ptr() == optimizer;
  });
}

bool TorchHooks::is_nested_step() { return is_true(python_.is_nested_step()); }

bool TorchHooks::scan_forward(Call forward) {
  return is_true(python_.scan_forward(nb::handle(arguments_of(forward).positional[0])));
}

void TorchHooks::scan_backward(Call backward) {
  python_.scan_backward(arguments_of(backward).find(0, "tensors"));
}

}  // namespace stepscope::bindings
