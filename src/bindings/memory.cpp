#include <nanobind/stl/string.h>

#include "bindings/bindings.hpp"

namespace stepscope::bindings {
namespace {

using memory::EventKind;
using record::Recorder;

bool attach_tap(Recorder& self, const std::string& method) {
  return self.attach_tap(method == "libc" ? memory::TapPoint::libc : memory::TapPoint::allocator);
}

void note_memory(Recorder& self, const std::string& device, const std::string& method) {
  self.journal().write(store::to_note(store::MemoryNote{device, method}));
}

void seed(Recorder& self, std::uint64_t address, std::uint64_t bytes, Category category) {
  self.memory_events().push({EventKind::seed, address, memory::with_category(bytes, category)});
}

void restart_ledger(Recorder& self) {
  self.memory_events().push({EventKind::restart, 0, self.memory_events().losses()});
}

template <EventKind kKind, class... Fields>
auto pushes() {
  return while_active(
      +[](Recorder& self, Fields... fields) { self.memory_events().push({kKind, fields...}); });
}

}  // namespace

void bind_memory(RecorderClass& recorder) {
  nb::enum_<Category>(recorder, "Category")
      .value("parameters", Category::parameters)
      .value("gradients", Category::gradients)
      .value("optimizer", Category::optimizer);
  recorder.def("attach_tap", while_active(attach_tap))
      .def("detach_tap", while_active(+[](Recorder& self) { self.detach_tap(); }))
      .def("note_memory", while_active(note_memory))
      .def("seed", while_active(seed))
      .def("seeds_complete", pushes<EventKind::seeds_complete>())
      .def("claim_batch", pushes<EventKind::claim_batch, std::uint64_t>())
      .def("allocated", pushes<EventKind::allocate, std::uint64_t, std::uint64_t>())
      .def("allocated_with_grad",
           pushes<EventKind::allocate_with_grad, std::uint64_t, std::uint64_t>())
      .def("freed", pushes<EventKind::free, std::uint64_t>())
      .def("pause_ledger", pushes<EventKind::pause>())
      .def("restart_ledger", while_active(restart_ledger))
      .def("memory_events",
           while_active(+[](Recorder& self) { return self.memory_events().pushed(); }))
      .def("ledger_needs_restart",
           while_active(+[](Recorder& self) { return self.monitor().needs_restart(); }))
      .def("parameters_freed",
           while_active(+[](Recorder& self) { return self.monitor().parameters_freed(); }));
}

}  // namespace stepscope::bindings
