// What a run used and made.
#pragma once

#include <filesystem>
#include <vector>

#include "store/artifact_note.hpp"

namespace stepscope::analyze {

struct Artifact {
  int attempt = 0;
  int rank = 0;
  store::ArtifactNote note;
};

/// By attempt, rank and time. What several ranks recorded alike, or several attempts used alike, is
/// given once. Throws Error if the run cannot be read.
std::vector<Artifact> read_artifacts(const std::filesystem::path& run);

}  // namespace stepscope::analyze
