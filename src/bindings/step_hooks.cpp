#include "bindings/step_hooks.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

namespace stepscope::bindings {
namespace {

/// Walking the model catches what the ledger cannot infer, such as state loaded mid-run.
constexpr std::int64_t kSeedEverySteps = 256;
/// The ledger tells late that parameters were replaced, so a loop that does so keeps being walked.
constexpr std::int64_t kSeedStepsAfterReplacement = 64;

std::uintptr_t address_of(nb::handle object) {
  return reinterpret_cast<std::uintptr_t>(object.ptr());
}

bool is_true(nb::handle value) {
  const int truth = PyObject_IsTrue(value.ptr());
  if (truth < 0) throw nb::python_error();
  return truth != 0;
}

/// An argument of a call, given by position or by name. None if it was not.
nb::object argument(const nb::tuple& args, const nb::dict& kwargs, std::size_t position,
                    const char* name) {
  if (position < args.size()) return args[position];
  return kwargs.contains(name) ? nb::object(kwargs[name]) : nb::none();
}

template <class Result, class... Arguments>
auto hook(const char* what, Result (StepHooks::*method)(Arguments...)) {
  return [what, method](StepHooks& self, Arguments... arguments) {
    return self.guarded(what, [&] { return (self.*method)(arguments...); });
  };
}

template <bool kMakesIterator>
bool begin_fetch(StepHooks& self, nb::handle, nb::handle) {
  return self.guarded("time.phases_s.data", [&self] { return self.fetch_begin(kMakesIterator); });
}

}  // namespace

StepHooks::StepHooks(record::Recorder& recorder, nb::handle watcher, TensorReader& reader,
                     BatchPricer& pricer, nb::object is_grad_enabled, nb::object waiting)
    : recorder_(recorder),
      watcher_(watcher),
      reader_(reader),
      pricer_(pricer),
      is_grad_enabled_(std::move(is_grad_enabled)),
      waiting_(std::move(waiting)),
      seed_until_step_(recorder.steps().current_step()) {}

void StepHooks::watch(nb::handle layer, bool drops_first_label) {
  forget(address_of(layer));
  layers_.push_back({address_of(layer), drops_first_label});
}

void StepHooks::forget(std::uintptr_t address) {
  std::erase_if(layers_, [address](const Layer& layer) { return layer.address == address; });
}

void StepHooks::use_explicit_steps() {
  has_explicit_steps = true;
  if (auto* steps = clock()) steps->use_explicit_steps();
}

void StepHooks::leave(nb::handle error) {
  is_busy = is_closed;
  if (!error.is_none()) recorder_.mark_exception();
}

bool StepHooks::fetch_begin(bool makes_iterator) {
  // A loader that another thread reads ahead from costs the training thread nothing.
  if (is_busy || !recorder_.is_training_thread()) return false;
  is_busy = true;
  recorder_.steps().fetch_begin(makes_iterator);
  if (is_scanning) ask("pause_scan");
  return true;
}

void StepHooks::fetch_end(nb::handle error) {
  const bool exhausted = PyErr_GivenExceptionMatches(error.ptr(), PyExc_StopIteration) != 0;
  leave(exhausted ? nb::handle(Py_None) : error);
  recorder_.steps().fetch_end(exhausted);
}

bool StepHooks::forward_begin(const nb::tuple& args, const nb::dict& kwargs) {
  static const nb::handle kTraining = interned("training");
  if (is_busy || args.empty()) return false;
  const nb::object module = args[0];
  const auto found = std::ranges::find(layers_, address_of(module), &Layer::address);
  const std::optional<Layer> layer = found != layers_.end() ? std::optional(*found) : std::nullopt;
  if (!layer && !is_true(ask("wraps_watched", module))) return false;
  recorder_.claim_training_thread();
  saw_forward = true;
  const bool with_grad = is_true(is_grad_enabled_());
  if (with_grad) before_step();
  const bool is_training = is_true(nb::getattr(module, kTraining));
  auto* steps = clock();
  if (steps == nullptr) return false;
  const bool counts = steps->forward_begin(is_training, with_grad);
  is_busy = true;
  if (!counts) return true;
  guarded("tokens", [&] { count_batch(layer, args, kwargs); });
  if (steps->is_scanned(steps->current_step())) ask("scan_forward", module);
  return true;
}

void StepHooks::count_batch(const std::optional<Layer>& layer, const nb::tuple& args,
                            const nb::dict& kwargs) {
  const bool is_by_name = args.size() == 1 && kwargs.size() > 1;
  const bool is_counted = layer && is_by_name && !counts_in_python &&
                          reader_.count_padded_batch(kwargs, layer->drops_first_label);
  if (is_counted && pricer_.price(args[0])) return;
  tells_forward_end_ = true;
  ask(is_counted ? "price_call" : "count_call", args, kwargs);
}

void StepHooks::forward_end(nb::handle error) {
  leave(error);
  recorder_.steps().forward_end();
  if (std::exchange(tells_forward_end_, false) || is_scanning) ask("after_forward");
}

bool StepHooks::backward_begin(const nb::tuple& args, const nb::dict& kwargs) {
  if (is_busy) return false;
  if (needs_seed) ask("seed");
  is_busy = true;
  if (is_scanning) ask("scan_graph", argument(args, kwargs, 0, "tensors"));
  if (auto* steps = clock()) steps->backward_begin();
  if (is_scanning) ask("scan_backward");
  return true;
}

void StepHooks::backward_end(nb::handle error) {
  leave(error);
  recorder_.steps().backward_end();
  if (is_scanning) ask("pause_scan");
  // Later passes of a step mostly add to the same gradients, so they wait for the optimizer.
  if (++backwards_ == 1) tag_gradients();
}

void StepHooks::tag_gradients() {
  static const nb::handle kGroups = interned("param_groups");
  static const nb::handle kParameters = interned("params");
  std::vector<nb::object> unusual;
  bool has_optimizer = false;
  const nb::list references = optimizers;
  for (const nb::handle reference : references) {
    const nb::object optimizer = reference();
    if (optimizer.is_none()) continue;
    has_optimizer = true;
    for (const nb::handle group : nb::getattr(optimizer, kGroups)) {
      reader_.tag_gradients(nb::object(group[kParameters]), unusual);
    }
  }
  if (!has_optimizer) {
    const nb::object parameters = ask("parameters");
    if (!parameters.is_none()) reader_.tag_gradients(parameters, unusual);
  }
  if (!unusual.empty()) ask("name_gradients", unusual);
}

bool StepHooks::is_ours(nb::handle optimizer) {
  for (const nb::handle reference : given_optimizers) {
    if (reference().is(optimizer)) return !optimizer.is_none();
  }
  return is_true(ask("accepts", optimizer));
}

void StepHooks::optimizer_begin(nb::handle optimizer) {
  if (is_busy || !is_ours(optimizer)) return;
  // An exception skips the closing hook, so a depth above zero is checked against the stack.
  step_depth_ = step_depth_ > 0 && is_true(ask("is_nested_step")) ? step_depth_ + 1 : 1;
  if (step_depth_ > 1) return;
  stepping_ = optimizer.ptr();
  if (auto* steps = clock()) steps->optimizer_begin();
  if (backwards_ != 1) tag_gradients();
  if (is_scanning) ask("scan_optimizer");
}

void StepHooks::optimizer_end(nb::handle optimizer) {
  static const nb::handle kFoundInf = interned("found_inf");
  if (is_busy || step_depth_ == 0 || (optimizer.ptr() != stepping_ && !is_ours(optimizer))) return;
  if (--step_depth_ > 0) return;
  scaler_skipped_ = false;
  // A fused optimizer is always called, and skips the update itself.
  const nb::object overflow = nb::getattr(optimizer, kFoundInf, nb::none());
  complete(!overflow.is_none() && is_true(overflow.attr("is_cpu")) && is_true(overflow));
}

bool StepHooks::scaler_begin(const nb::tuple& args, const nb::dict& kwargs) {
  if (is_busy || !is_ours(argument(args, kwargs, 1, "optimizer"))) return false;
  scaler_skipped_ = true;  // Until the optimizer shows otherwise.
  if (auto* steps = clock()) steps->optimizer_begin();
  return true;
}

void StepHooks::scaler_end(nb::handle error) {
  if (scaler_skipped_ && error.is_none()) complete(/*skipped=*/true);
}

void StepHooks::complete(bool skipped) {
  if (!has_explicit_steps) before_step_ends();
  auto* steps = clock();
  if (steps != nullptr && steps->optimizer_end(skipped)) after_step();
}

void StepHooks::begin_step() {
  has_explicit_steps = true;
  before_step();
  if (auto* steps = clock()) steps->begin_step();
}

void StepHooks::end_step(std::optional<std::int64_t> number) {
  before_step_ends();
  if (auto* steps = clock()) steps->end_step(number);
  after_step();
}

void StepHooks::before_step() {
  if (needs_seed || steps_in_python) ask("before_step");
}

bool StepHooks::wants_seed(std::int64_t step) {
  const record::Monitor& monitor = recorder_.monitor();
  if (const std::uint64_t freed = monitor.parameters_freed(); freed != parameters_freed_) {
    parameters_freed_ = freed;
    seed_until_step_ = step + kSeedStepsAfterReplacement;
  }
  return step <= seed_until_step_ || step % kSeedEverySteps == 0 ||
         recorder_.steps().is_scanned(step) || monitor.needs_restart();
}

void StepHooks::before_step_ends() {
  const auto* steps = clock();
  if (steps != nullptr && wants_seed(steps->current_step())) ask("seed_again");
  if (is_scanning) ask("finish_scan");
}

void StepHooks::after_step() {
  backwards_ = 0;
  if (steps_in_python || is_true(waiting_)) ask("after_step");
}

void bind_step_hooks(nb::module_& module) {
  const auto error = nb::arg().none();
  nb::class_<StepHooks>(module, "StepHooks")
      .def(nb::init<record::Recorder&, nb::handle, TensorReader&, BatchPricer&, nb::object,
                    nb::object>(),
           nb::keep_alive<1, 2>(), nb::keep_alive<1, 4>(), nb::keep_alive<1, 5>())
      .def("watch", &StepHooks::watch)
      .def("forget", &StepHooks::forget)
      .def("use_explicit_steps", &StepHooks::use_explicit_steps)
      .def("close", &StepHooks::close)
      .def("iter_begin", begin_fetch<true>)
      .def("fetch_begin", begin_fetch<false>)
      .def("fetch_end", hook("time.phases_s.data", &StepHooks::fetch_end), error)
      .def("forward_begin", hook("time.phases_s.forward", &StepHooks::forward_begin))
      .def("forward_end", hook("time.phases_s.forward", &StepHooks::forward_end), error)
      .def("backward_begin", hook("time.phases_s.backward", &StepHooks::backward_begin))
      .def("backward_end", hook("time.phases_s.backward", &StepHooks::backward_end), error)
      .def("optimizer_begin", hook("time.phases_s.optimizer", &StepHooks::optimizer_begin))
      .def("optimizer_end", hook("time.phases_s.optimizer", &StepHooks::optimizer_end))
      .def("scaler_begin", hook("time.phases_s.optimizer", &StepHooks::scaler_begin))
      .def("scaler_end", hook("time.phases_s.optimizer", &StepHooks::scaler_end), error)
      .def("begin_step", hook("steps", &StepHooks::begin_step))
      .def("end_step", hook("steps", &StepHooks::end_step), nb::arg().none())
      .def_rw("is_busy", &StepHooks::is_busy)
      .def_ro("is_closed", &StepHooks::is_closed)
      .def_ro("has_explicit_steps", &StepHooks::has_explicit_steps)
      .def_ro("saw_forward", &StepHooks::saw_forward)
      .def_rw("needs_seed", &StepHooks::needs_seed)
      .def_rw("is_scanning", &StepHooks::is_scanning)
      .def_rw("counts_in_python", &StepHooks::counts_in_python)
      .def_rw("steps_in_python", &StepHooks::steps_in_python)
      .def_rw("optimizers", &StepHooks::optimizers)
      .def_rw("given_optimizers", &StepHooks::given_optimizers);
}

}  // namespace stepscope::bindings
