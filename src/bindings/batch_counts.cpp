#include "record/batch_counts.hpp"

#include <bit>

#include "bindings/bindings.hpp"

namespace stepscope::bindings {
namespace {

/// A two-dimensional integer or boolean tensor in host memory. The caller has checked that it is
/// one.
record::Grid grid_of(nb::handle tensor) {
  static const nb::handle shape_name = PyUnicode_InternFromString("shape");
  static const nb::handle stride_name = PyUnicode_InternFromString("stride");
  static const nb::handle itemsize_name = PyUnicode_InternFromString("element_size");
  static const nb::handle data_ptr_name = PyUnicode_InternFromString("data_ptr");
  const auto shape = nb::borrow<nb::tuple>(tensor.attr(shape_name));
  const auto stride = nb::borrow<nb::tuple>(tensor.attr(stride_name)());
  const auto item_bytes = nb::cast<unsigned>(tensor.attr(itemsize_name)());
  return {PyLong_AsVoidPtr(tensor.attr(data_ptr_name)().ptr()),
          static_cast<record::ElementType>(std::countr_zero(item_bytes)),
          nb::cast<std::int64_t>(shape[0]),
          nb::cast<std::int64_t>(shape[1]),
          nb::cast<std::int64_t>(stride[0]),
          nb::cast<std::int64_t>(stride[1])};
}

}  // namespace

void bind_batch_counts(nb::module_& module) {
  module.def("count_other_than",
             [](nb::handle tensor, std::int64_t value, std::int64_t first_column) {
               return record::count_other_than(grid_of(tensor), value, first_column);
             });
  module.def("count_documents",
             [](nb::handle tensor) { return record::count_documents(grid_of(tensor)); });
}

}  // namespace stepscope::bindings
