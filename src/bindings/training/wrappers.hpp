// Wrappers around other people's functions that run no Python of their own.
//
// The model's work empties the processor's caches between two hooks, and the interpreter then costs
// several times what it does in a loop. So everything in this folder is called in every step, and
// calls back into Python only for what is rare. The GIL protects all state.
#pragma once

#include <span>

#include "bindings/bindings.hpp"

namespace stepscope::bindings {

/// The arguments of a call that is under way, as the interpreter passed them.
struct Arguments {
  std::span<PyObject* const> positional;
  PyObject* names = nullptr;  ///< A tuple, or null. Their values follow the positional ones.

  [[nodiscard]] std::size_t keyword_count() const {
    return names == nullptr ? 0 : static_cast<std::size_t>(PyTuple_GET_SIZE(names));
  }
  [[nodiscard]] nb::handle keyword_name(std::size_t index) const {
    return PyTuple_GET_ITEM(names, index);
  }
  [[nodiscard]] nb::handle keyword_value(std::size_t index) const {
    return positional.data()[positional.size() + index];
  }

  /// One that may be given by position or by name. None if it was not.
  [[nodiscard]] nb::handle find(std::size_t position, const char* name) const;
  [[nodiscard]] nb::list args() const;
  [[nodiscard]] nb::dict kwargs() const;
};

/// What a wrapper tells of each call. What either method throws, the call raises.
class Observer {
 public:
  Observer() = default;
  Observer(const Observer&) = delete;
  Observer& operator=(const Observer&) = delete;
  virtual ~Observer() = default;

  virtual void begin(const Arguments& /*call*/) {}
  /// Follows each `begin` exactly once, with the same object, even if that threw. `error` is null
  /// unless the call raised.
  virtual void end(const Arguments& /*call*/, nb::handle /*error*/) {}
};

/// A module's global variable or a thread's local one, read without running Python.
class Variable {
 public:
  /// `place` is the module's dict, or the `threading.local`, and the name.
  explicit Variable(const nb::tuple& place) : owner_(place[0]), name_(place[1]) {}

  /// Whether it is there, and neither None nor False.
  [[nodiscard]] bool is_set() const {
    if (!PyDict_Check(owner_.ptr())) return nb::getattr(owner_, name_, Py_False).is(Py_True);
    const PyObject* value = PyDict_GetItem(owner_.ptr(), name_.ptr());
    return value != nullptr && value != Py_None && value != Py_False;
  }

 private:
  nb::object owner_;
  nb::object name_;
};

inline bool is_true(nb::handle value) {
  if (value.is(Py_True) || value.is(Py_False)) return value.is(Py_True);
  const int truth = PyObject_IsTrue(value.ptr());
  if (truth < 0) throw nb::python_error();
  return truth != 0;
}

/// What a weak reference refers to, or None.
inline nb::object referent(nb::handle reference) {
#if PY_VERSION_HEX >= 0x030D0000
  PyObject* found = nullptr;
  return PyWeakref_GetRef(reference.ptr(), &found) > 0 ? nb::steal(found) : nb::none();
#else
  return nb::borrow(PyWeakref_GET_OBJECT(reference.ptr()));
#endif
}

/// Nothing for what is not a str, or cannot be UTF-8.
inline std::optional<std::string_view> text_of(nb::handle value) {
  if (!PyUnicode_CheckExact(value.ptr())) return std::nullopt;
  Py_ssize_t size = 0;
  const char* bytes = PyUnicode_AsUTF8AndSize(value.ptr(), &size);
  if (bytes != nullptr) return std::string_view(bytes, static_cast<std::size_t>(size));
  PyErr_Clear();
  return std::nullopt;
}

}  // namespace stepscope::bindings
