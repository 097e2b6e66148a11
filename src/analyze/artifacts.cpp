#include "analyze/artifacts.hpp"

#include "store/process_log.hpp"

namespace stepscope::analyze {

ArtifactList::Identity ArtifactList::identity_of(const Artifact& artifact) {
  const store::ArtifactNote& note = artifact.note;
  std::int64_t newest_ns = 0;
  for (const store::ArtifactFile& file : note.files) {
    newest_ns = std::max(newest_ns, file.modified_ns);
  }
  return {note.made,
          note.kind,
          note.location,
          note.made ? artifact.attempt : 0,
          note.made ? note.step : 0,
          note.bytes,
          newest_ns};
}

void ArtifactList::add(const store::ProcessLog& log) {
  for (const auto& [id, note] : log.artifacts) {
    Artifact artifact{log.process.attempt, log.process.rank, note};
    if (seen_.insert(identity_of(artifact)).second) artifacts_.push_back(std::move(artifact));
  }
}

}  // namespace stepscope::analyze
