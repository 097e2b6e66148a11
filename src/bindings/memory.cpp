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

/// Names the gradients of these parameters. It runs on every step, and so skips the interpreter.
/// Returns those that are not plain dense tensors, for the caller to look into.
nb::list tag_gradients(Recorder& self, const nb::list& parameters, nb::handle tensor_type) {
  static const nb::handle grad_name = PyUnicode_InternFromString("grad");
  static const nb::handle data_ptr_name = PyUnicode_InternFromString("data_ptr");
  nb::list unusual;
  for (const nb::handle parameter : parameters) {
    const nb::object grad = nb::getattr(parameter, grad_name);
    if (grad.is_none()) continue;
    const nb::object address = nb::steal(
        grad.type().is(tensor_type) ? PyObject_CallMethodNoArgs(grad.ptr(), data_ptr_name.ptr())
                                    : nullptr);
    if (address.is_valid()) {
      self.memory_events().push({EventKind::categorize, nb::cast<std::uint64_t>(address),
                                 store::index_of(Category::gradients)});
    } else {
      PyErr_Clear();
      unusual.append(grad);
    }
  }
  return unusual;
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
      .def("tag_gradients", while_active(tag_gradients))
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
