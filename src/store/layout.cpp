#include "store/layout.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdio>
#include <ctime>
#include <optional>
#include <random>
#include <tuple>

#include "store/blocks.hpp"
#include "store/limits.hpp"
#include "store/notes.hpp"

namespace stepscope::store {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kLogExtension = ".steplog";
constexpr std::string_view kLaunchPrefix = "launch-";

std::optional<int> take_number_after(std::string_view prefix, std::string_view& text) {
  if (!text.starts_with(prefix)) return std::nullopt;
  int number = 0;
  const auto [end, error] = std::from_chars(text.begin() + prefix.size(), text.end(), number);
  if (error != std::errc() || number < 0 || number >= kMaxWorldSize) return std::nullopt;
  text = {end, text.end()};
  return number;
}

std::vector<fs::path> entries_of(const fs::path& directory) {
  std::vector<fs::path> entries;
  std::error_code error;
  for (fs::directory_iterator entry(directory, error), end; !error && entry != end;
       entry.increment(error)) {
    entries.push_back(entry->path());
  }
  return entries;
}

// An unreadable log is dated by its file, so that an older run is never shown in its place.
std::int64_t opened_wall_ns(const fs::path& log) {
  const auto by_file = [&log] {
    std::error_code error;
    const auto time = fs::last_write_time(log, error);
    return error ? 0
                 : std::chrono::file_clock::to_sys(time).time_since_epoch() /
                       std::chrono::nanoseconds(1);
  };
  try {
    const std::optional<Note> note = read_first_note(log);
    const auto process = note ? from_note<ProcessNote>(*note) : std::nullopt;
    return process ? wrapping_add(process->wall_ns, process->opened_ns) : by_file();
  } catch (const Error&) {
    return by_file();
  }
}

}  // namespace

std::string new_run_id(std::int64_t wall_ns) {
  const std::time_t seconds = wall_ns / 1'000'000'000;
  std::tm utc{};
  ::gmtime_r(&seconds, &utc);
  std::array<char, 40> id{};
  const std::size_t size = std::strftime(id.data(), id.size(), "%Y%m%d-%H%M%S", &utc);
  std::snprintf(&id[size], id.size() - size, "-%06x", std::random_device()() & 0xFFFFFFU);
  return id.data();
}

fs::path log_path(const fs::path& run, int attempt, int rank) {
  return run / ("attempt" + std::to_string(attempt) + "-rank" + std::to_string(rank) +
                std::string(kLogExtension));
}

fs::path ring_path_of(fs::path log) { return log.replace_extension(".ring"); }

fs::path launch_log_path(const fs::path& run, const std::string& id) {
  return run / (std::string(kLaunchPrefix) + id + std::string(kLogExtension));
}

fs::path config_path(const fs::path& run, int attempt) {
  return run / ("config-" + run.filename().string() +
                (attempt > 1 ? "-attempt" + std::to_string(attempt) : "") + ".yaml");
}

std::optional<Note> read_first_note(const fs::path& log) {
  BlockReader blocks(log);
  std::optional<Block> block = blocks.next();
  const auto record = block ? take_record(block->payload) : std::nullopt;
  return record && record->is<Note>() ? record->as<Note>() : std::nullopt;
}

std::vector<fs::path> list_launch_logs(const fs::path& run) {
  std::vector<fs::path> paths = entries_of(run);
  std::erase_if(paths, [](const fs::path& path) {
    return !path.filename().string().starts_with(kLaunchPrefix) ||
           path.extension() != kLogExtension;
  });
  return paths;
}

void remove_attempt(const LogFile& log) {
  std::error_code ignored;
  const fs::path run = log.path.parent_path();
  fs::remove(log.path, ignored);
  if (log.rank == 0) fs::remove(config_path(run, log.attempt), ignored);
  fs::remove(run, ignored);
}

std::vector<LogFile> list_logs(const fs::path& run) {
  std::vector<LogFile> logs;
  for (const fs::path& path : entries_of(run)) {
    const std::string name = path.filename();
    std::string_view rest = name;
    const std::optional<int> attempt = take_number_after("attempt", rest);
    const std::optional<int> rank = take_number_after("-rank", rest);
    if (attempt && rank && rest == kLogExtension) logs.push_back({*attempt, *rank, path});
  }
  std::ranges::sort(logs, {}, [](const LogFile& log) { return std::pair(log.attempt, log.rank); });
  return logs;
}

std::vector<fs::path> list_runs(const fs::path& directory) {
  std::vector<std::pair<std::int64_t, fs::path>> dated;
  for (const fs::path& path : entries_of(directory)) {
    const std::vector<LogFile> logs = list_logs(path);
    if (!logs.empty()) dated.emplace_back(opened_wall_ns(logs.back().path), path);
  }
  std::ranges::sort(dated, std::greater());
  std::vector<fs::path> runs;
  runs.reserve(dated.size());
  for (auto& [time, path] : dated) runs.push_back(std::move(path));
  return runs;
}

fs::path find_run(const fs::path& path) {
  const std::string name = "'" + path.string() + "'";
  const std::string remedy =
      "; pass the directory that was given to stepscope.start, or the Trainer's output_dir";
  std::error_code error;
  const fs::directory_iterator probe(path, error);
  if (error == std::errc::no_such_file_or_directory) throw Error(name + " does not exist" + remedy);
  if (error == std::errc::not_a_directory) throw Error(name + " is a file, not a run" + remedy);
  if (error)
    throw Error("cannot read " + name + ": " + error.message() + "; check its permissions");

  if (!list_logs(path).empty()) return path;
  for (const fs::path& directory : {path, path / kFrameworkFolder}) {
    const std::vector<fs::path> runs = list_runs(directory);
    if (!runs.empty()) return runs.front();
  }
  throw Error(name + " holds no stepscope run" + remedy);
}

}  // namespace stepscope::store
