// The views of a run that adapters hand to other tools while training, or as it ends.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include "analyze/throughput.hpp"
#include "bindings/bindings.hpp"
#include "export/scanner.hpp"
#include "export/timing.hpp"

namespace stepscope::bindings {
namespace {

using record::Recorder;

/// The figures that go into a framework's own logs. Nothing is read from disk.
class LiveFigures {
 public:
  explicit LiveFigures(Recorder& recorder) : recorder_(recorder) {}

  /// Rates over the steps since the last call that gave any; with `whole_attempt`, over all steps.
  nb::dict read(bool whole_attempt) {
    nb::dict figures;
    if (!recorder_.is_active()) return figures;
    const store::StepFigures& totals = recorder_.steps().totals();
    store::StepFigures window = totals;
    if (!whole_attempt) {
      reported_.for_each([&window](auto field, std::int64_t value) { window.add(field, -value); });
    }
    if (const std::optional<double> rate = analyze::throughput_of(window).tokens_per_second()) {
      figures["stepscope/tokens_per_second"] = *rate * recorder_.world_size();
      figures["stepscope/tokens_per_second_per_device"] = *rate;
      reported_ = totals;
    }
    // The ledger runs a little behind. That is too much only for the first figure and the last.
    if (whole_attempt || recorder_.monitor().peak_bytes() == 0) recorder_.monitor().catch_up();
    if (const std::int64_t peak = recorder_.monitor().peak_bytes(); peak > 0) {
      figures["stepscope/peak_memory_bytes"] = peak;
    }
    return figures;
  }

 private:
  Recorder& recorder_;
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
  nb::class_<LiveFigures>(module, "LiveFigures")
      .def(nb::init<Recorder&>(), nb::keep_alive<1, 2>())
      .def("read", &LiveFigures::read);
  module.def("scan", scan);
  module.def("append_timing", [](Recorder& recorder, const std::filesystem::path& path) {
    present::append_process_timing(recorder.log_file(), path);
  });
}

}  // namespace stepscope::bindings
