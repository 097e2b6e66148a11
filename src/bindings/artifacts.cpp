#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>

#include "bindings/bindings.hpp"
#include "record/sources/artifacts/artifact_writer.hpp"

namespace stepscope::bindings {

void bind_artifacts(nb::module_& module) {
  using record::ArtifactWriter;
  nb::class_<ArtifactWriter>(module, "ArtifactWriter")
      .def_static(
          "start",
          [](record::Recorder& owner, bool with_digests, double finish_timeout_s) {
            return owner.sources().start<ArtifactWriter>(owner.journal(), with_digests,
                                                         record::to_timeout(finish_timeout_s));
          },
          nb::keep_alive<0, 1>())
      // As a path, a location may hold bytes that are not UTF-8.
      .def(
          "add",
          [](ArtifactWriter& self, bool made, const std::string& kind,
             const std::filesystem::path& location,
             std::int64_t step) { self.add(made, kind, location, step); },
          nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace stepscope::bindings
