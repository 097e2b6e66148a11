// Counting for the batches that Python has to make sense of.
#include "bindings/bindings.hpp"
#include "bindings/tensor_reader.hpp"
#include "record/sources/tokens/batch_counts.hpp"

namespace stepscope::bindings {
namespace {

using record::Grid;

/// A two-dimensional integer or boolean tensor in host memory. The caller has checked that it is.
Grid grid_of(nb::handle tensor) {
  const auto shape = nb::borrow<nb::tuple>(tensor.attr("shape"));
  const auto stride = nb::borrow<nb::tuple>(tensor.attr("stride")());
  return {PyLong_AsVoidPtr(tensor.attr("data_ptr")().ptr()),
          integer_type(nb::cast<unsigned>(tensor.attr("element_size")())),
          nb::cast<std::int64_t>(shape[0]),
          nb::cast<std::int64_t>(shape[1]),
          nb::cast<std::int64_t>(stride[0]),
          nb::cast<std::int64_t>(stride[1])};
}

}  // namespace

void bind_tensors(nb::module_& module) {
  module.attr("IGNORED_LABEL") = kIgnoredLabel;
  module.def("count_other_than",
             [](nb::handle tensor, std::int64_t value, std::int64_t first_column) {
               return count_other_than(grid_of(tensor), value, first_column);
             });
  module.def("count_documents", [](nb::handle tensor) { return count_documents(grid_of(tensor)); });
  module.def("count_document_pairs",
             [](nb::handle tensor) { return count_document_pairs(grid_of(tensor)); });
  nb::class_<TensorReader>(module, "TensorReader")
      .def(nb::init<record::Recorder&, nb::handle>(), nb::keep_alive<1, 2>())
      .def("count_padded_batch", &TensorReader::count_padded_batch);
}

}  // namespace stepscope::bindings
