#include "bindings/training/wrappers.hpp"

namespace stepscope::bindings {
namespace {

/// A wrapper is a built-in function of a tuple, which the garbage collector can see into.
enum WrapperField : std::uint8_t { kObserver, kOriginal, kAttribute };

/// Runs one of an observer's methods. False if it left a Python exception.
template <class Action>
bool succeeds(Action action) {
  try {
    action();
    return true;
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return false;
}

[[gnu::cold]] void end_with_error(Observer& observer, const Arguments& call) {
  nb::python_error error;
  if (succeeds([&] { observer.end(call, error.value()); })) return error.restore();
  nb::python_error later;
  if (!later.value().is(error.value())) {
    PyException_SetContext(later.value().ptr(), error.value().inc_ref().ptr());
  }
  later.restore();
}

// When the interpreter exits, it ends a daemon thread by unwinding its stack without the GIL. So no
// destructor or handler of ours may be live while the original runs.
PyObject* call_original(PyObject* fields, PyObject* const* values, std::size_t count,
                        PyObject* names) {
  PyObject* original = PyTuple_GET_ITEM(fields, kOriginal);
  if (original == Py_None) return Py_NewRef(Py_None);
  PyObject* attribute = PyTuple_GET_ITEM(fields, kAttribute);
  if (attribute == Py_None) return PyObject_Vectorcall(original, values, count, names);
  PyObject* function = PyObject_GetAttr(original, attribute);
  if (function == nullptr) return nullptr;
  PyObject* result = PyObject_Vectorcall(function, values, count, names);
  Py_DECREF(function);
  return result;
}

PyObject* call_observed(PyObject* fields, PyObject* const* values, Py_ssize_t count,
                        PyObject* names) {
  Observer& observer = *nb::inst_ptr<Observer>(PyTuple_GET_ITEM(fields, kObserver));
  const Arguments call{{values, static_cast<std::size_t>(count)}, names};
  PyObject* result = succeeds([&] { observer.begin(call); })
                         ? call_original(fields, values, call.positional.size(), names)
                         : nullptr;
  if (result == nullptr) {
    end_with_error(observer, call);
  } else if (!succeeds([&] { observer.end(call, {}); })) {
    Py_CLEAR(result);
  }
  return result;
}

// The cast through void(*)() is how the C API takes a function with keywords.
PyMethodDef observed_method = {
    "observed", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_observed)),
    METH_FASTCALL | METH_KEYWORDS, nullptr};

nb::object observed(Observer& observer, nb::handle original, nb::handle attribute) {
  const nb::tuple fields = nb::make_tuple(nb::find(observer), original, attribute);
  return nb::steal(PyCFunction_New(&observed_method, fields.ptr()));
}

PyObject* first_in_closure(PyObject* function) {
  return PyCell_GET(PyTuple_GET_ITEM(PyFunction_GET_CLOSURE(function), 0));
}

PyObject* call_first_in_closure(PyObject* function, PyObject* const* values, std::size_t count,
                                PyObject* names) {
  return PyObject_Vectorcall(first_in_closure(function), values, count, names);
}

/// The function stays one for all who look into it, as compilers and picklers do. Only a call
/// skips its code, and goes to the first of its free variables.
void skip_code_of(nb::handle function) {
  if (!PyFunction_Check(function.ptr()) || PyFunction_GET_CLOSURE(function.ptr()) == nullptr ||
      !PyCFunction_Check(first_in_closure(function.ptr()))) {
    throw nb::type_error("the function's first free variable must be a native wrapper");
  }
  auto* object = reinterpret_cast<PyFunctionObject*>(function.ptr());
#if PY_VERSION_HEX >= 0x030C0000
  PyFunction_SetVectorcall(object, call_first_in_closure);
#else
  object->vectorcall = call_first_in_closure;
#endif
}

}  // namespace

nb::handle Arguments::find(std::size_t position, const char* name) const {
  if (position < positional.size()) return positional[position];
  for (std::size_t i = 0; i < keyword_count(); ++i) {
    if (text_of(keyword_name(i)) == name) return keyword_value(i);
  }
  return Py_None;
}

nb::list Arguments::args() const {
  nb::list all;
  for (const nb::handle value : positional) all.append(value);
  return all;
}

nb::dict Arguments::kwargs() const {
  nb::dict all;
  for (std::size_t i = 0; i < keyword_count(); ++i) all[keyword_name(i)] = keyword_value(i);
  return all;
}

void bind_wrappers(nb::module_& module) {
  nb::class_<Observer>(module, "Observer")
      .def("around", observed, nb::arg().none(), nb::arg("attribute") = nb::none());
  module.def("skip_code_of", skip_code_of);
}

}  // namespace stepscope::bindings
