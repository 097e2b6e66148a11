// Where runs lie on disk:  DIR/<run id>/attempt<A>-rank<R>.steplog, and .ring while it is open.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "store/records.hpp"

namespace stepscope::store {

/// The folder inside a framework's output directory. The Hub's uploader skips names with a "_".
inline constexpr std::string_view kFrameworkFolder = "_stepscope";

struct LogFile {
  int attempt = 0;  ///< From 1.
  int rank = 0;
  std::filesystem::path path;
};

/// A UTC time and a random suffix, such as "20260131-154500-9f3a1c".
std::string new_run_id(std::int64_t wall_ns);

std::filesystem::path log_path(const std::filesystem::path& run, int attempt, int rank);
std::filesystem::path ring_path_of(std::filesystem::path log);
std::filesystem::path launch_log_path(const std::filesystem::path& run, const std::string& id);
/// config-<run id>.yaml, and from the second attempt on, config-<run id>-attempt<A>.yaml.
std::filesystem::path config_path(const std::filesystem::path& run, int attempt);

/// The note that a log opens with. Throws Error if the file is not a log that can be read.
std::optional<Note> read_first_note(const std::filesystem::path& log);

std::vector<std::filesystem::path> list_launch_logs(const std::filesystem::path& run);

/// Deletes one process's files, and its run if they were the last.
void remove_attempt(const LogFile& log);

/// The logs of one run, by attempt and then by rank.
std::vector<LogFile> list_logs(const std::filesystem::path& run);

/// The runs in a directory. The one whose last attempt began latest comes first.
std::vector<std::filesystem::path> list_runs(const std::filesystem::path& directory);

/// The run that a user means by `path`: itself, or the newest in it or in its kFrameworkFolder.
/// Throws Error if there is none.
std::filesystem::path find_run(const std::filesystem::path& path);

}  // namespace stepscope::store
