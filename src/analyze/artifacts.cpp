#include "analyze/artifacts.hpp"

#include <map>
#include <set>
#include <tuple>

#include "store/layout.hpp"
#include "store/record_reader.hpp"

namespace stepscope::analyze {
namespace {

std::map<std::int64_t, store::ArtifactNote> notes_by_id(const store::LogFile& file) {
  std::map<std::int64_t, store::ArtifactNote> notes;
  store::RecordReader reader(file.path);
  while (const std::optional<store::RawRecord> raw = reader.next()) {
    const auto note = raw->is<store::Note>() ? raw->as<store::Note>() : std::nullopt;
    if (const auto artifact = note ? store::artifact_from_note(*note) : std::nullopt) {
      notes[artifact->id] = *artifact;
    }
  }
  return notes;
}

auto identity_of(const Artifact& artifact) {
  const store::ArtifactNote& note = artifact.note;
  std::int64_t newest_ns = 0;
  for (const store::ArtifactFile& file : note.files) {
    newest_ns = std::max(newest_ns, file.modified_ns);
  }
  return std::tuple(note.made, note.kind, note.location, note.made ? artifact.attempt : 0,
                    note.made ? note.step : 0, note.bytes, newest_ns);
}

}  // namespace

std::vector<Artifact> read_artifacts(const std::filesystem::path& run) {
  std::vector<Artifact> artifacts;
  std::set<decltype(identity_of({}))> seen;
  for (const store::LogFile& file : store::list_logs(run)) {
    for (auto& [id, note] : notes_by_id(file)) {
      Artifact artifact{file.attempt, file.rank, std::move(note)};
      if (seen.insert(identity_of(artifact)).second) artifacts.push_back(std::move(artifact));
    }
  }
  return artifacts;
}

}  // namespace stepscope::analyze
