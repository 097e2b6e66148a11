#include "store/artifact_note.hpp"

#include "base/json.hpp"

namespace stepscope::store {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(ArtifactFile, path, bytes, modified_ns, sha256)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(ArtifactNote, id, made, kind, location, revision,
                                                step, wall_ns, listed, bytes, file_count, files,
                                                awaits_digests)

Note artifact_to_note(const ArtifactNote& artifact) {
  return {std::string(ArtifactNote::kKind), dump_json(artifact)};
}

std::optional<ArtifactNote> artifact_from_note(const Note& note) {
  if (note.kind != ArtifactNote::kKind) return std::nullopt;
  const std::optional<Json> json = parse_note_json(note.json);
  if (!json) return std::nullopt;
  try {
    return json->get<ArtifactNote>();
  } catch (const Json::exception&) {
    return std::nullopt;
  }
}

}  // namespace stepscope::store
