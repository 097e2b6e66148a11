#include "store/notes.hpp"

#include "base/json.hpp"
#include "store/artifact_note.hpp"

namespace stepscope {

// A status that this version does not know reads as the first one here.
NLOHMANN_JSON_SERIALIZE_ENUM(Status, {{Status::failed, store::name_of(Status::failed)},
                                      {Status::finished, store::name_of(Status::finished)},
                                      {Status::terminated, store::name_of(Status::terminated)},
                                      {Status::killed, store::name_of(Status::killed)}})

namespace store {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(ProcessNote, run_id, attempt, rank, local_rank,
                                                world_size, host, pid, pid_scope, start_ticks,
                                                wall_ns, monotonic_ns, opened_ns, resumed_from_step,
                                                ring, version, command)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(ModelNote, name, parameters, trainable_parameters)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(FrameworkNote, name, trainer_class, version)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(MemoryNote, device, method)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(GapNote, what, why)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(CheckpointNote, step)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(EndNote, status, reason, time_ns, dropped_records)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(LaunchNote, id, command, wall_ns, duration_ns,
                                                exit_code, signal, signal_name, oom_killed,
                                                last_attempt)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(ArtifactFile, path, bytes, modified_ns, sha256)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(ArtifactNote, id, made, kind, location, revision,
                                                step, wall_ns, listed, bytes, file_count, files,
                                                awaits_digests)

template <class Kind>
Note to_note(const Kind& value) {
  return {std::string(Kind::kKind), dump_json(value)};
}

template <class Kind>
std::optional<Kind> from_note(const Note& note) {
  if (note.kind != Kind::kKind) return std::nullopt;
  const std::optional<Json> json = parse_note_json(note.json);
  try {
    return json ? std::optional(json->get<Kind>()) : std::nullopt;
  } catch (const Json::exception&) {
    return std::nullopt;
  }
}

template Note to_note(const ProcessNote&);
template std::optional<ProcessNote> from_note(const Note&);
template Note to_note(const ModelNote&);
template std::optional<ModelNote> from_note(const Note&);
template Note to_note(const FrameworkNote&);
template std::optional<FrameworkNote> from_note(const Note&);
template Note to_note(const MemoryNote&);
template std::optional<MemoryNote> from_note(const Note&);
template Note to_note(const GapNote&);
template std::optional<GapNote> from_note(const Note&);
template Note to_note(const CheckpointNote&);
template std::optional<CheckpointNote> from_note(const Note&);
template Note to_note(const EndNote&);
template std::optional<EndNote> from_note(const Note&);
template Note to_note(const LaunchNote&);
template std::optional<LaunchNote> from_note(const Note&);
template Note to_note(const ArtifactNote&);
template std::optional<ArtifactNote> from_note(const Note&);

}  // namespace store
}  // namespace stepscope
