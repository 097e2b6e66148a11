// `run.log`, without the interpreter. A dict of plain numbers goes from its keys' hashes to a
// series group and on to the ring; anything else is handed to a Python function.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <unordered_map>
#include <vector>

#include "bindings/bindings.hpp"

namespace stepscope::bindings {
namespace {

using namespace nb::literals;

class Logger {
 public:
  Logger(record::Recorder& recorder, nb::object convert)
      : recorder_(recorder), convert_(std::move(convert)) {}

  void log(nb::handle metrics, nb::handle step) {
    if (recorder_.is_active() && !log_plain(metrics, step)) convert_(metrics, step);
  }

  /// False, with nothing logged, unless it is a dict from str to float or int and a plain step.
  bool log_plain(nb::handle metrics, nb::handle step_object) {
    std::int64_t given_step = 0;
    if (!PyDict_Check(metrics.ptr())) return false;
    if (!step_object.is_none() && !nb::try_cast(step_object, given_step, false)) return false;
    const auto step = step_object.is_none() ? std::nullopt : std::optional(given_step);

    keys_.clear();
    values_.clear();
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t position = 0; PyDict_Next(metrics.ptr(), &position, &key, &value) != 0;) {
      if (!read_number(value, values_.emplace_back())) return false;
      keys_.push_back(key);
    }
    if (keys_.empty() || !recorder_.is_active()) return true;
    if (last_ == nullptr || !std::ranges::equal(keys_, last_->keys, {}, {}, &nb::object::ptr)) {
      return log_with_other_keys(step);
    }
    recorder_.log(last_->id, values_, step);
    return true;
  }

  /// Lets go of the Python function, which may refer back to this.
  void release() { convert_ = nb::none(); }

 private:
  static constexpr std::size_t kMaxGroupsCached = 1024;

  struct Group {
    std::vector<nb::object> keys;  ///< Held, so that their addresses stay theirs.
    std::uint32_t id = 0;
  };

  static bool read_number(PyObject* value, double& number) {
    if (PyFloat_Check(value)) {
      number = PyFloat_AS_DOUBLE(value);
      return true;
    }
    if (!PyLong_Check(value)) return false;
    int overflow = 0;
    number = static_cast<double>(PyLong_AsLongLongAndOverflow(value, &overflow));
    return overflow == 0;
  }

  bool log_with_other_keys(std::optional<std::int64_t> step) {
    std::size_t hash = 0;
    for (PyObject* key : keys_) {
      if (!PyUnicode_CheckExact(key)) return false;
      hash = hash * 1'000'003 + static_cast<std::size_t>(PyObject_Hash(key));
    }
    const auto same_text = [](PyObject* key, const nb::object& known) {
      return key == known.ptr() || PyUnicode_Compare(key, known.ptr()) == 0;
    };
    if (const auto found = groups_.find(hash);
        found != groups_.end() && std::ranges::equal(keys_, found->second.keys, same_text)) {
      last_ = &found->second;
      recorder_.log(last_->id, values_, step);
      return true;
    }

    std::vector<std::string_view> names(keys_.size());
    std::vector<Metric> metrics;
    Group group;
    for (std::size_t i = 0; i < keys_.size(); ++i) {
      if (!nb::try_cast(nb::handle(keys_[i]), names[i])) return false;
      metrics.push_back({names[i], values_[i]});
      group.keys.push_back(nb::borrow(keys_[i]));
    }
    recorder_.log(metrics, step);
    if (const std::optional<std::uint32_t> id = recorder_.series_names().group(names)) {
      if (groups_.size() >= kMaxGroupsCached) groups_.clear();
      group.id = *id;
      last_ = &(groups_[hash] = std::move(group));
    }
    return true;
  }

  record::Recorder& recorder_;
  nb::object convert_;
  std::unordered_map<std::size_t, Group> groups_;
  const Group* last_ = nullptr;
  // Reused between calls. The GIL guards them: nothing that uses them runs Python code.
  std::vector<PyObject*> keys_;
  std::vector<double> values_;
};

}  // namespace

void bind_logger(nb::module_& module) {
  nb::class_<Logger>(module, "Logger")
      .def(nb::init<record::Recorder&, nb::object>(), nb::keep_alive<1, 2>())
      .def("log", &Logger::log, "metrics"_a.none(), "step"_a = nb::none())
      .def("log_plain", &Logger::log_plain, "metrics"_a, "step"_a.none())
      .def("release", &Logger::release);
}

}  // namespace stepscope::bindings
