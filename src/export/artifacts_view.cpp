#include "export/artifacts_view.hpp"

#include "base/units.hpp"
#include "export/table.hpp"

namespace stepscope::present {
namespace {

/// Of a longer list, half of this many are shown from each end.
constexpr std::size_t kMaxListed = 12;

std::string direction_of(const store::ArtifactNote& note) { return note.made ? "made" : "used"; }

std::string size_phrase(const store::ArtifactNote& note) {
  if (!note.listed) return {};
  return format_bytes(note.bytes) +
         (note.file_count == 1 ? "" : " in " + format_count(note.file_count) + " files");
}

}  // namespace

Json artifact_json(const analyze::Artifact& artifact) {
  const store::ArtifactNote& note = artifact.note;
  Json files = Json::array();
  for (const store::ArtifactFile& file : note.files) {
    files.push_back({{"path", file.path},
                     {"bytes", file.bytes},
                     {"modified", format_utc(file.modified_ns)},
                     {"sha256", text_or_null(file.sha256)}});
  }
  return {{"direction", direction_of(note)},
          {"kind", note.kind},
          {"path", note.location},
          {"revision", text_or_null(note.revision)},
          {"attempt", artifact.attempt},
          {"rank", artifact.rank},
          {"step", note.step},
          {"recorded", format_utc(note.wall_ns)},
          {"bytes", note.listed ? Json(note.bytes) : Json()},
          {"file_count", note.listed ? Json(note.file_count) : Json()},
          {"files", std::move(files)}};
}

Json artifacts_json(std::span<const analyze::Artifact> artifacts) {
  Json list = Json::array();
  for (const analyze::Artifact& artifact : artifacts) list.push_back(artifact_json(artifact));
  return list;
}

std::string artifacts_section(std::span<const analyze::Artifact> artifacts, bool color) {
  if (artifacts.empty()) return {};
  Table table("llrrl");
  table.add({{"Artifacts", Style::bold},
             {"kind", Style::dim},
             {"step", Style::dim},
             {"size", Style::dim},
             {"path", Style::dim}});
  for (std::size_t i = 0; i < artifacts.size(); ++i) {
    if (i == kMaxListed / 2 && artifacts.size() > kMaxListed) {
      const std::size_t left_out = artifacts.size() - kMaxListed;
      table.add(
          {{"  ..."}, {}, {}, {}, {std::to_string(left_out) + " more in --json", Style::dim}});
      i += left_out;
    }
    const store::ArtifactNote& note = artifacts[i].note;
    table.add({{"  " + direction_of(note)},
               {note.kind},
               {format_count(note.step)},
               {size_phrase(note)},
               {note.location}});
  }
  return table.render(color);
}

}  // namespace stepscope::present
