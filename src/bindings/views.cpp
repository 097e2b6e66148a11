// The views of a run that adapters hand to other tools while training, or as it ends.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include "analyze/throughput.hpp"
#include "bindings/bindings.hpp"
#include "export/scanner.hpp"
#include "export/timing.hpp"
#include "steps/job_watch.hpp"

namespace stepscope::bindings {
namespace {

using record::Recorder;

/// The figures that go into a framework's own logs. Nothing is read from disk while training runs.
class LiveFigures {
 public:
  /// `job` is null unless this is rank 0 of several.
  LiveFigures(Recorder& recorder, record::JobWatch* job) : recorder_(recorder), job_(job) {}

  /// Rates over the steps since the last call that gave any; with `whole_attempt`, over all steps.
  nb::dict read(bool whole_attempt, std::int64_t ranks_per_batch) {
    nb::dict figures;
    if (!recorder_.is_active()) return figures;
    const store::StepFigures& totals = recorder_.steps().totals();
    store::StepFigures window = totals;
    if (!whole_attempt) {
      reported_.for_each([&window](auto field, std::int64_t value) { window.add(field, -value); });
    }
    const analyze::Throughput own = as_one_of(analyze::throughput_of(window), ranks_per_batch);
    if (add_rates(figures, own, 1)) reported_ = totals;
    // The ledger runs a little behind. That is too much only for the first figure and the last.
    if (whole_attempt || recorder_.monitor().peak_bytes() == 0) recorder_.monitor().catch_up();
    const std::int64_t peak =
        std::max(recorder_.monitor().peak_bytes(), add_job(figures, whole_attempt));
    if (peak > 0) figures["stepscope/peak_memory_bytes"] = peak;
    return figures;
  }

 private:
  bool add_rates(nb::dict& figures, const analyze::Throughput& seen, std::int64_t ranks) const {
    const std::optional<double> rate = seen.tokens_per_second_per_device();
    if (!rate) return false;
    figures["stepscope/tokens_per_second"] = analyze::over_job(rate, recorder_.world_size());
    figures["stepscope/tokens_per_second_per_device"] = *rate;
    if (recorder_.world_size() > 1) figures["stepscope/ranks_seen"] = ranks;
    return true;
  }

  /// Returns the job's peak so far.
  std::int64_t add_job(nb::dict& figures, bool whole_attempt) {
    if (job_ == nullptr) return 0;
    if (whole_attempt) {
      const nb::gil_scoped_release unlocked;
      job_->finish();
    }
    const std::optional<store::JobWindow> window = job_->take(whole_attempt);
    if (!window) return 0;
    add_rates(figures, analyze::throughput_of(*window), window->ranks);
    return window->peak_bytes;
  }

  Recorder& recorder_;
  record::JobWatch* job_;
  store::StepFigures reported_;
};

std::optional<std::pair<std::int64_t, std::string>> scan(Recorder& recorder, std::int64_t step) {
  if (recorder.is_active()) recorder.monitor().catch_up();
  const nb::gil_scoped_release unlocked;
  std::optional<present::Scan> found = present::scan_nearest(recorder.directory(), step);
  if (!found) return std::nullopt;
  return std::pair(found->step, std::move(found->json));
}

}  // namespace

void bind_views(nb::module_& module) {
  nb::class_<record::JobWatch>(module, "JobWatch")
      .def(nb::init<Recorder&>(), nb::keep_alive<1, 2>())
      .def("finish", &record::JobWatch::finish, nb::call_guard<nb::gil_scoped_release>());
  nb::class_<LiveFigures>(module, "LiveFigures")
      .def(nb::init<Recorder&, record::JobWatch*>(), nb::arg(), nb::arg().none(),
           nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def("read", &LiveFigures::read);
  module.def("scan", scan);
  module.def("append_timing", [](Recorder& recorder, const std::filesystem::path& path) {
    present::append_process_timing(recorder.log_file(), path);
  });
}

}  // namespace stepscope::bindings
