#include "bindings/plan.hpp"

#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>

#include "export/plan_output.hpp"
#include "export/table.hpp"

namespace stepscope::bindings {
namespace {

namespace nb = nanobind;
using namespace nb::literals;
using memory::Forecast;
using memory::Rehearsal;
using present::Plan;
using Count = std::int64_t;

void enter(Rehearsal& self, std::string_view phase) {
  const auto index = std::ranges::find(store::kPhaseNames, phase) - store::kPhaseNames.begin();
  if (index == std::ssize(store::kPhaseNames)) throw Error("no phase is " + std::string(phase));
  self.enter(static_cast<Phase>(index));
}

Forecast forecast(const Rehearsal& self, Count shards, Count layer_bytes, Count rest_bytes,
                  Count trainable_layer_bytes, Count trainable_rest_bytes) {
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
      .def(nb::init<std::string, Count, Count, Count, Count, Count, Forecast, std::optional<Count>,
                    std::optional<Count>>(),
           "setup"_a, "parameters"_a, "trainable_parameters"_a, "batch_size"_a, "seq_len"_a,
           "shards"_a, "forecast"_a, "limit_bytes"_a.none(), "max_batch_size"_a.none())
      .def("json", present::plan_json)
      .def("text", [](const Plan& self, int fd) {
        return present::plan_text(self, present::wants_color(fd));
      });
  module.def("largest_batch_size", memory::largest_batch_size);
}

}  // namespace stepscope::bindings
