#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>

#include "analyze/plan/forecast.hpp"
#include "bindings/bindings.hpp"
#include "present/formats/formats.hpp"
#include "present/terminal/views.hpp"

namespace stepscope::bindings {
namespace {

using namespace nb::literals;
using analyze::Forecast;
using analyze::Plan;
using analyze::Rehearsal;
using Int = std::int64_t;

void enter(Rehearsal& self, std::string_view phase) {
  const auto index = std::ranges::find(store::kPhaseNames, phase) - store::kPhaseNames.begin();
  if (index == std::ssize(store::kPhaseNames)) throw Error("no phase is " + std::string(phase));
  self.enter(static_cast<Phase>(index));
}

Forecast forecast(const Rehearsal& self, Int shards, Int layer_bytes, Int rest_bytes,
                  Int trainable_layer_bytes, Int trainable_rest_bytes) {
  return self.forecast(
      {shards, layer_bytes, rest_bytes, trainable_layer_bytes, trainable_rest_bytes});
}

}  // namespace

void bind_plan(nb::module_& module) {
  nb::class_<Forecast>(module, "Forecast").def_prop_ro("peak_bytes", [](const Forecast& self) {
    return store::total(self.at_peak);
  });
  nb::class_<Rehearsal>(module, "Rehearsal")
      .def(nb::init())
      .def("enter", enter)
      .def("end_step", &Rehearsal::end_step)
      .def("allocate", &Rehearsal::allocate)
      .def("free", &Rehearsal::free)
      .def("categorize", &Rehearsal::categorize)
      .def("forecast", forecast);
  nb::class_<Plan>(module, "Plan")
      .def(nb::init<std::string, Int, Int, Int, Int, Int, Forecast, std::optional<Int>,
                    std::optional<Int>>(),
           "setup"_a, "parameters"_a, "trainable_parameters"_a, "batch_size"_a, "seq_len"_a,
           "shards"_a, "forecast"_a, "limit_bytes"_a.none(), "max_batch_size"_a.none())
      .def("json", present::plan_json)
      .def("text", [](const Plan& self, int fd) {
        return present::plan_text(self, present::wants_color(fd));
      });
  module.def("largest_batch_size", analyze::largest_batch_size);
}

}  // namespace stepscope::bindings
