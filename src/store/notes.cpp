#include "store/notes.hpp"

#include "base/json.hpp"

namespace stepscope {

// A status that this version does not know reads as the first one here.
NLOHMANN_JSON_SERIALIZE_ENUM(Status, {{Status::failed, store::name_of(Status::failed)},
                                      {Status::finished, store::name_of(Status::finished)},
                                      {Status::terminated, store::name_of(Status::terminated)},
                                      {Status::killed, store::name_of(Status::killed)}})

namespace store {
namespace {

// One list of keys for each kind serves both directions.
template <class Visit>
void for_each_key(ProcessNote& note, Visit visit) {
  visit("run_id", note.run_id);
  visit("attempt", note.attempt);
  visit("rank", note.rank);
  visit("local_rank", note.local_rank);
  visit("world_size", note.world_size);
  visit("host", note.host);
  visit("pid", note.pid);
  visit("pid_scope", note.pid_scope);
  visit("start_ticks", note.start_ticks);
  visit("wall_ns", note.wall_ns);
  visit("monotonic_ns", note.monotonic_ns);
  visit("opened_ns", note.opened_ns);
  visit("resumed_from_step", note.resumed_from_step);
  visit("ring", note.ring);
  visit("version", note.version);
  visit("command", note.command);
}

template <class Visit>
void for_each_key(ModelNote& note, Visit visit) {
  visit("name", note.name);
  visit("parameters", note.parameters);
  visit("trainable_parameters", note.trainable_parameters);
}

template <class Visit>
void for_each_key(FrameworkNote& note, Visit visit) {
  visit("name", note.name);
  visit("trainer_class", note.trainer_class);
  visit("version", note.version);
}

template <class Visit>
void for_each_key(MemoryNote& note, Visit visit) {
  visit("device", note.device);
  visit("method", note.method);
}

template <class Visit>
void for_each_key(GapNote& note, Visit visit) {
  visit("what", note.what);
  visit("why", note.why);
}

template <class Visit>
void for_each_key(CheckpointNote& note, Visit visit) {
  visit("step", note.step);
}

template <class Visit>
void for_each_key(EndNote& note, Visit visit) {
  visit("status", note.status);
  visit("reason", note.reason);
  visit("time_ns", note.time_ns);
  visit("dropped_records", note.dropped_records);
}

template <class Visit>
void for_each_key(LaunchNote& note, Visit visit) {
  visit("id", note.id);
  visit("command", note.command);
  visit("wall_ns", note.wall_ns);
  visit("duration_ns", note.duration_ns);
  visit("exit_code", note.exit_code);
  visit("signal", note.signal);
  visit("signal_name", note.signal_name);
  visit("oom_killed", note.oom_killed);
  visit("last_attempt", note.last_attempt);
}

}  // namespace

template <class Kind>
Note to_note(const Kind& value) {
  Json json = Json::object();
  Kind copy = value;
  for_each_key(copy, [&json](const char* key, const auto& field) { json[key] = field; });
  return {std::string(Kind::kKind), dump_json(json)};
}

template <class Kind>
std::optional<Kind> from_note(const Note& note) {
  if (note.kind != Kind::kKind) return std::nullopt;
  const std::optional<Json> json = parse_note_json(note.json);
  if (!json) return std::nullopt;
  Kind value;
  try {
    for_each_key(value, [&json](const char* key, auto& field) {
      if (const auto found = json->find(key); found != json->end()) found->get_to(field);
    });
  } catch (const Json::exception&) {
    return std::nullopt;
  }
  return value;
}

template Note to_note(const ProcessNote&);
template Note to_note(const ModelNote&);
template Note to_note(const FrameworkNote&);
template Note to_note(const MemoryNote&);
template Note to_note(const GapNote&);
template Note to_note(const CheckpointNote&);
template Note to_note(const EndNote&);
template Note to_note(const LaunchNote&);
template std::optional<LaunchNote> from_note(const Note&);
template std::optional<ProcessNote> from_note(const Note&);
template std::optional<ModelNote> from_note(const Note&);
template std::optional<FrameworkNote> from_note(const Note&);
template std::optional<MemoryNote> from_note(const Note&);
template std::optional<GapNote> from_note(const Note&);
template std::optional<CheckpointNote> from_note(const Note&);
template std::optional<EndNote> from_note(const Note&);

}  // namespace store
}  // namespace stepscope
