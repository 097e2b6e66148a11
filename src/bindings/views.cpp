// The views of a run that adapters hand to other tools while training, or as it ends.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include "bindings/bindings.hpp"
#include "present/formats/formats.hpp"
#include "steps/live/job_watch.hpp"

namespace stepscope::bindings {
namespace {

using record::Recorder;

void start_job_watch(steps::JobWatch* self, Recorder& recorder) {
  const auto write = [&recorder](store::JobWindow& window) {
    if (!recorder.is_active()) return false;
    window.time_ns = recorder.steps().now_ns();
    recorder.journal().write(window);
    return true;
  };
  new (self) steps::JobWatch(recorder.log_file(), recorder.world_size(), {write, record::warn});
}

std::optional<std::pair<std::int64_t, std::string>> scan(Recorder& recorder, std::int64_t step) {
  if (recorder.is_active()) recorder.monitor().catch_up();
  const nb::gil_scoped_release unlocked;
  std::optional<present::Scan> found = present::scan_nearest(recorder.directory(), step);
  if (!found) return std::nullopt;
  return std::pair(found->step, std::move(found->json));
}

}  // namespace

void bind_views(nb::module_& module) {
  nb::class_<steps::JobWatch>(module, "JobWatch")
      .def("__init__", start_job_watch, nb::keep_alive<1, 2>())
      .def("finish", &steps::JobWatch::finish, nb::call_guard<nb::gil_scoped_release>());
  module.def("scan", scan);
  module.def("append_timing", [](Recorder& recorder, const std::filesystem::path& path) {
    present::append_process_timing(recorder.log_file(), path);
  });
}

}  // namespace stepscope::bindings
