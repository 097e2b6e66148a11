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

/// The figures that go into a framework's own logs. Nothing is read from disk while training runs.
class LiveFigures {
 public:
  /// `job` is null unless this is rank 0 of several.
  LiveFigures(Recorder& recorder, steps::JobWatch* job) : recorder_(recorder), job_(job) {}

  /// Rates over the steps since the last call that gave any; with `whole_attempt`, over all steps.
  nb::dict read(bool whole_attempt, std::int64_t ranks_per_batch) {
    nb::dict figures;
    if (!recorder_.is_active()) return figures;
    const store::StepFigures& totals = recorder_.steps().totals();
    store::StepFigures window = totals;
    if (!whole_attempt) {
      reported_.for_each([&window](auto field, std::int64_t value) { window.add(field, -value); });
    }
    steps::StepRow own =
        steps::row_of({.ranks = 1, .ranks_per_batch = ranks_per_batch, .figures = window});
    if (steps::kTokensPerSecond.of(own)) reported_ = totals;
    // Memory is replayed a little behind training. That is too much for the first figure, which may
    // follow a move to another device, and for the last.
    const bool is_first = !std::exchange(has_read_, true) || recorder_.monitor().peak_bytes() == 0;
    if (whole_attempt || is_first) recorder_.monitor().catch_up();
    std::int64_t peak_bytes = recorder_.monitor().peak_bytes();
    if (const std::optional<store::JobWindow> job = job_window(whole_attempt)) {
      peak_bytes = std::max(peak_bytes, job->peak_bytes);
      if (steps::kTokensPerSecond.of(steps::row_of(*job))) own = steps::row_of(*job);
    }
    own.peak = peak_bytes > 0 ? std::optional(steps::TensorBytes{peak_bytes}) : std::nullopt;
    add_figures(figures, own);
    return figures;
  }

 private:
  void add_figures(nb::dict& figures, const steps::StepRow& seen) const {
    for (const steps::Figure& figure : steps::catalogue()) {
      if (figure.framework_log_key.empty()) continue;
      const std::optional<double> value =
          figure.reduction == steps::Reduction::job_rate
              ? steps::for_world(figure, seen, recorder_.world_size())
              : figure.of_job(seen);
      const std::string key = std::string(steps::kOwnPrefix).append(figure.framework_log_key);
      if (value)
        figures[key.c_str()] =
            figure.is_whole() ? nb::cast(whole_number(*value)) : nb::cast(*value);
    }
    if (recorder_.world_size() > 1 && steps::kTokensPerSecond.of(seen)) {
      figures["stepscope/ranks_seen"] = whole_number(seen.ranks);
    }
  }

  std::optional<store::JobWindow> job_window(bool whole_attempt) {
    if (job_ == nullptr) return std::nullopt;
    if (whole_attempt) {
      const nb::gil_scoped_release unlocked;
      job_->finish();
    }
    return job_->take(whole_attempt);
  }

  Recorder& recorder_;
  steps::JobWatch* job_;
  store::StepFigures reported_;
  bool has_read_ = false;
};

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
  nb::class_<LiveFigures>(module, "LiveFigures")
      .def(nb::init<Recorder&, steps::JobWatch*>(), nb::arg(), nb::arg().none(),
           nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def("read", &LiveFigures::read);
  module.def("scan", scan);
  module.def("append_timing", [](Recorder& recorder, const std::filesystem::path& path) {
    present::append_process_timing(recorder.log_file(), path);
  });
}

}  // namespace stepscope::bindings
