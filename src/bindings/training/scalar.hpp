// Reads a tensor of no dimensions from its bytes, which may come from a device later.
#pragma once

#include <bit>
#include <cmath>
#include <limits>

#include "base/encoding.hpp"
#include "bindings/training/dense_tensor.hpp"
#include "bindings/training/wrappers.hpp"

namespace stepscope::bindings {

inline double from_bfloat16(const char* data) {
  return std::bit_cast<float>(std::uint32_t{load_word<std::uint16_t>(data)} << 16U);
}

inline double from_float16(const char* data) {
  const unsigned bits = load_word<std::uint16_t>(data);
  const int exponent = static_cast<int>(bits >> 10U & 0x1FU);
  const unsigned fraction = bits & 0x3FFU;
  double size = std::ldexp(exponent == 0 ? 2 * fraction : 0x400U | fraction, exponent - 25);
  if (exponent == 0x1F) size = fraction == 0 ? HUGE_VAL : std::numeric_limits<double>::quiet_NaN();
  return (bits & 0x8000U) != 0 ? -size : size;
}

template <class Number>
double from_native(const char* data) {
  return static_cast<double>(load_word<Number>(data));
}

using ScalarReader = double (*)(const char*);

/// Null for a type that Python has to read.
inline ScalarReader reader_of(const nb::dlpack::dtype& type) {
  if (type == nb::dtype<float>()) return from_native<float>;
  if (type == nb::dtype<double>()) return from_native<double>;
  if (type == nb::dtype<std::int64_t>()) return from_native<std::int64_t>;
  if (type == nb::dtype<std::int32_t>()) return from_native<std::int32_t>;
  const auto code = static_cast<nb::dlpack::dtype_code>(type.code);
  if (type.bits != 16) return nullptr;
  if (code == nb::dlpack::dtype_code::Bfloat) return from_bfloat16;
  return code == nb::dlpack::dtype_code::Float ? from_float16 : nullptr;
}

struct Scalar {
  DenseTensors::View view;
  const char* data;
  ScalarReader read;
};

inline std::optional<Scalar> scalar_in(const DenseTensors& tensors, nb::handle value) {
  static const nb::handle kIsNegated = interned("is_neg");
  const std::optional<DenseTensors::View> view = tensors.view(value);
  if (!view || view->ndim != 0 || view->data == nullptr) return std::nullopt;
  const ScalarReader read = reader_of(view->dtype);
  // A negated view's sign is not in its data.
  if (read == nullptr || is_true(nb::getattr(value, kIsNegated)())) return std::nullopt;
  return Scalar{*view, static_cast<const char*>(view->data) + view->byte_offset, read};
}

}  // namespace stepscope::bindings
