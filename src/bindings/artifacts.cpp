#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>

#include "bindings/bindings.hpp"
#include "record/sources/artifacts/artifact_writer.hpp"

namespace stepscope::bindings {

void bind_artifacts(nb::module_& module) {
  using record::ArtifactWriter;
  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
  nb::class_<ArtifactWriter>(module, "ArtifactWriter")
      .def(
          "__init__",
          [](ArtifactWriter* self, record::Recorder& recorder, bool with_digests) {
            new (self) ArtifactWriter(recorder.journal(), with_digests);
          },
          nb::keep_alive<1, 2>())
      // As a path, a location may hold bytes that are not UTF-8.
      .def(
          "add",
          [](ArtifactWriter& self, bool made, const std::string& kind,
             const std::filesystem::path& location,
             std::int64_t step) { self.add(made, kind, location, step); },
          WithoutGil())
      .def(
          "finish",
          [](ArtifactWriter& self, double timeout_s) {
            self.finish(std::chrono::duration_cast<std::chrono::nanoseconds>(
                std::chrono::duration<double>(timeout_s)));
          },
          WithoutGil());
}

}  // namespace stepscope::bindings
