#include "bindings/training/logger.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "base/encoding.hpp"
#include "steps/catalogue.hpp"

namespace stepscope::bindings {
namespace {

using namespace nb::literals;

constexpr std::size_t kMaxGroupsCached = 1024;

bool read_number(PyObject* value, double& number) {
  if (PyFloat_Check(value)) {
    number = PyFloat_AS_DOUBLE(value);
    return true;
  }
  if (!PyLong_Check(value)) return false;
  int overflow = 0;
  number = static_cast<double>(PyLong_AsLongLongAndOverflow(value, &overflow));
  return overflow == 0;
}

double from_bfloat16(const char* data) {
  return std::bit_cast<float>(std::uint32_t{load_word<std::uint16_t>(data)} << 16U);
}

double from_float16(const char* data) {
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
ScalarReader reader_of(const nb::dlpack::dtype& type) {
  if (type == nb::dtype<float>()) return from_native<float>;
  if (type == nb::dtype<double>()) return from_native<double>;
  if (type == nb::dtype<std::int64_t>()) return from_native<std::int64_t>;
  if (type == nb::dtype<std::int32_t>()) return from_native<std::int32_t>;
  const auto code = static_cast<nb::dlpack::dtype_code>(type.code);
  if (type.bits != 16) return nullptr;
  if (code == nb::dlpack::dtype_code::Bfloat) return from_bfloat16;
  return code == nb::dlpack::dtype_code::Float ? from_float16 : nullptr;
}

}  // namespace

template <bool kSkipsOurs>
bool Logger::log_numbers(nb::handle metrics, nb::handle step_object) {
  std::int64_t given_step = 0;
  if (!PyDict_Check(metrics.ptr())) return false;
  if (!step_object.is_none() && !nb::try_cast(step_object, given_step, false)) return false;
  const auto step = step_object.is_none() ? std::nullopt : std::optional(given_step);

  keys_.clear();
  values_.clear();
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(metrics.ptr(), &position, &key, &value) != 0;) {
    if (kSkipsOurs && text_of(key).value_or("").starts_with(steps::kOwnPrefix)) continue;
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

bool Logger::log_with_other_keys(std::optional<std::int64_t> step) {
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

bool Logger::log_for_framework(nb::handle logs, nb::handle step) {
  return recorder_.is_active() && log_numbers<true>(logs, step);
}

// While Python holds values that are on their way, later ones queue behind them, to stay in order.
bool Logger::log_with_tensors(nb::handle metrics, nb::handle step) {
  static const nb::handle kIsNegated = interned("is_neg");
  std::int64_t number = recorder_.steps().last_step();
  if (reader_ == nullptr || !PyDict_CheckExact(metrics.ptr())) return false;
  if (!step.is_none() && !nb::try_cast(step, number, false)) return false;
  const nb::dict here;
  std::vector<record::Downloads::Region> regions;
  std::vector<std::pair<std::string, ScalarReader>> late;
  for (const auto [key, value] : nb::borrow<nb::dict>(metrics)) {
    const std::optional<std::string_view> name = text_of(key);
    if (!name) return false;
    if (double plain = 0; read_number(value.ptr(), plain)) {
      here[key] = value;
      continue;
    }
    const std::optional<DenseTensors::View> view = reader_->tensors().view(value);
    const ScalarReader read = view ? reader_of(view->dtype) : nullptr;
    if (read == nullptr || view->ndim != 0 || view->data == nullptr) return false;
    if (is_true(nb::getattr(value, kIsNegated)())) return false;  // Its sign is not in its data.
    const char* data = static_cast<const char*>(view->data) + view->byte_offset;
    if (view->device.device_type == nb::device::cpu::value) {
      here[key] = read(data);
    } else if (reader_->is_on_device(*view)) {
      regions.push_back({data, view->dtype.bits / 8U});
      late.emplace_back(*name, read);
    } else {
      return false;
    }
  }
  if (!recorder_.is_active()) return true;
  if (!late.empty()) {
    auto deliver = [&recorder = recorder_, late = std::move(late),
                    number](std::span<const void* const> places) {
      std::vector<Metric> arrived;
      for (std::size_t i = 0; i < late.size(); ++i) {
        arrived.push_back({late[i].first, late[i].second(static_cast<const char*>(places[i]))});
      }
      recorder.log(arrived, number);
    };
    record::Downloads& downloads = *reader_->downloads;
    downloads.deliver_ready();  // A run that only logs has no steps at which to do so.
    if (recorder_.steps().awaits_counts() ||
        !downloads.start(regions, recorder_.steps().last_step(), std::move(deliver))) {
      return false;
    }
  }
  return log_plain(here, step);
}

void bind_logger(nb::module_& module) {
  nb::class_<Logger>(module, "Logger")
      .def(nb::init<record::Recorder&, nb::object>(), nb::keep_alive<1, 2>())
      .def("log", &Logger::log, "metrics"_a.none(), "step"_a = nb::none())
      .def("log_plain", &Logger::log_plain, "metrics"_a, "step"_a.none())
      .def("read_tensors_with", &Logger::read_tensors_with, nb::keep_alive<1, 2>())
      .def("release", &Logger::release);
}

}  // namespace stepscope::bindings
