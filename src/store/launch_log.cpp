#include "store/launch_log.hpp"

#include <fcntl.h>

#include <algorithm>

#include "store/blocks.hpp"
#include "store/layout.hpp"

namespace stepscope::store {

bool write_launch(const std::filesystem::path& run, const LaunchNote& launch) {
  std::string record;
  append_record(record, to_note(launch));
  std::string bytes = preamble();
  append_block(bytes, kOutsideStream, record);
  const File file = File::create(launch_log_path(run, launch.id), O_WRONLY, 0666);
  std::string_view rest = bytes;
  return file && file.write(rest);
}

std::vector<LaunchNote> read_launches(const RunFiles& run) {
  std::vector<LaunchNote> launches;
  for (const std::filesystem::path& directory : run.directories) {
    for (const std::filesystem::path& path : list_launch_logs(directory)) {
      const std::optional<Note> note = read_first_note(path);
      if (auto launch = note ? from_note<LaunchNote>(*note) : std::nullopt) {
        launches.push_back(std::move(*launch));
      }
    }
  }
  std::ranges::sort(launches, {}, &LaunchNote::wall_ns);
  return launches;
}

}  // namespace stepscope::store
