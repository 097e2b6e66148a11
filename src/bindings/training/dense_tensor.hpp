// Looks at a tensor through DLPack's C exchange API: one C call, where asking for its address,
// shape, strides, type and device through Python costs five calls on cold code.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <optional>

namespace stepscope::bindings {

class DenseTensors {
 public:
  using View = nanobind::dlpack::dltensor;

  /// `type` is torch.Tensor. Versions without the API give no views.
  explicit DenseTensors(nanobind::handle type) : type_(nanobind::borrow(type)) {
    const nanobind::object capsule = getattr(type, "__dlpack_c_exchange_api__", nanobind::none());
    constexpr const char* kName = "dlpack_exchange_api";
    if (PyCapsule_IsValid(capsule.ptr(), kName) == 0) return;
    const auto* api = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), kName));
    if (api->major == 1) view_ = api->view;
  }

  [[nodiscard]] bool is_tensor(nanobind::handle object) const {
    return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type_.ptr())) != 0;
  }
  [[nodiscard]] bool is_exactly_tensor(nanobind::handle object) const {
    return object.type().is(type_);
  }

  /// Valid while the tensor lives. Nothing for a subclass, or a sparse or otherwise unusual tensor.
  [[nodiscard]] std::optional<View> view(nanobind::handle object) const {
    if (view_ == nullptr || !is_exactly_tensor(object)) return std::nullopt;
    View result;
    if (view_(object.ptr(), &result) == 0) return result;
    PyErr_Clear();
    return std::nullopt;
  }

  static std::uint64_t address_of(const View& view) {
    return reinterpret_cast<std::uintptr_t>(view.data) + view.byte_offset;
  }

 private:
  /// The start of DLPackExchangeAPI, which is fixed within a major version.
  struct ExchangeApi {
    std::uint32_t major;
    std::uint32_t minor;
    void* older_api;
    void* unused_functions[3];
    int (*view)(void* object, View* out);
  };

  nanobind::object type_;
  int (*view_)(void*, View*) = nullptr;
};

}  // namespace stepscope::bindings
