#include "store/layout.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdio>
#include <ctime>
#include <map>
#include <optional>
#include <random>
#include <set>
#include <tuple>

#include "base/limits.hpp"
#include "store/blocks.hpp"
#include "store/run_search.hpp"

namespace stepscope::store {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kLogExtension = ".steplog";
constexpr std::string_view kLaunchPrefix = "launch-";
constexpr const char* kRemedy =
    "; pass the directory that was given to stepscope.start, or the Trainer's output_dir";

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
  if (const std::optional<ProcessNote> process = read_process_note(log))
    return wrapping_add(process->wall_ns, process->opened_ns);
  std::error_code error;
  const auto time = fs::last_write_time(log, error);
  return error ? 0
               : std::chrono::file_clock::to_sys(time).time_since_epoch() /
                     std::chrono::nanoseconds(1);
}

/// Open files stay open. A folder that both have is merged.
void move_entries(const fs::path& from, const fs::path& to) {
  for (const fs::path& path : entries_of(from)) {
    std::error_code error;
    fs::rename(path, to / path.filename(), error);
    if (error && fs::is_directory(path, error)) {
      move_entries(path, to / path.filename());
      fs::remove(path, error);
    }
  }
}

/// The id that a run's first log was written under. Empty if that cannot be read.
std::string recorded_id(const fs::path& run) {
  const std::vector<LogFile> logs = list_logs(run);
  const auto process = logs.empty() ? std::nullopt : read_process_note(logs[0].path);
  return process ? process->run_id : "";
}

/// Those of `paths` that are runs, by when their last attempt began. A run comes before its copies.
std::vector<fs::path> newest_first(const std::vector<fs::path>& paths) {
  std::vector<std::pair<std::int64_t, fs::path>> dated;
  for (const fs::path& path : paths) {
    const std::vector<LogFile> logs = list_logs(path);
    if (!logs.empty()) dated.emplace_back(opened_wall_ns(logs.back().path), path);
  }
  std::ranges::sort(dated, [](const auto& a, const auto& b) {
    if (a.first != b.first) return a.first > b.first;
    const auto is_original = [](const fs::path& run) { return run.filename() == recorded_id(run); };
    return std::pair(is_original(a.second), a.second) > std::pair(is_original(b.second), b.second);
  });
  std::vector<fs::path> runs;
  runs.reserve(dated.size());
  for (auto& [time, path] : dated) runs.push_back(std::move(path));
  return runs;
}

std::vector<fs::path> runs_in(const fs::path& directory) {
  std::vector<fs::path> runs = list_runs(directory);
  return runs.empty() ? list_runs(directory / kFrameworkFolder) : runs;
}

/// Empty if `path` is no directory, or has no run in it or in the directories in it.
std::vector<fs::path> runs_at(const fs::path& path) {
  if (!list_logs(path).empty()) return {path};
  std::vector<fs::path> runs = runs_in(path);
  if (!runs.empty()) return runs;
  for (const fs::path& inner : entries_of(path))
    std::ranges::move(runs_in(inner), std::back_inserter(runs));
  return newest_first(runs);
}

/// Never empty.
std::vector<fs::path> runs_meant_by(const fs::path& path) {
  std::vector<fs::path> runs = runs_at(path);
  if (runs.empty()) runs = newest_first(run_named(path));
  if (!runs.empty()) return runs;
  if (std::error_code error; !fs::exists(path, error) && !error)
    throw NoRun("'" + path.string() + "' does not exist, and is no run's name or id" + kRemedy);
  std::vector<RunFiles> deeper = find_runs({&path, 1});
  std::erase_if(deeper, [](const RunFiles& run) { return list_logs(run).empty(); });
  if (deeper.empty()) refuse_as_empty(path);
  if (deeper.size() == 1) return deeper.front().directories;
  throw Error(several_runs({&path, 1}, deeper.size()) + "; give the name or the directory of one");
}

std::size_t count_runs(const std::vector<std::vector<fs::path>>& found) {
  std::set<std::string> ids;
  for (const std::vector<fs::path>& runs : found)
    std::ranges::transform(runs, std::inserter(ids, ids.end()), id_of_run);
  return ids.size();
}

}  // namespace

void require_directory(const fs::path& path) {
  const std::string name = "'" + path.string() + "'";
  std::error_code error;
  const fs::directory_iterator probe(path, error);
  if (error == std::errc::no_such_file_or_directory)
    throw NoRun(name + " does not exist" + kRemedy);
  if (error == std::errc::not_a_directory) throw Error(name + " is a file, not a run" + kRemedy);
  if (error)
    throw Error("cannot read " + name + ": " + error.message() + "; check its permissions");
}

void refuse_as_empty(const fs::path& path) {
  throw NoRun("'" + path.string() + "' holds no stepscope run" + kRemedy);
}

bool is_run_id(std::string_view name) {
  return name.size() == 22 && name[8] == '-' && name[15] == '-' &&
         name.find_first_not_of("0123456789-") > 15 &&
         name.find_first_not_of("0123456789abcdef", 16) == std::string_view::npos;
}

std::string id_of_run(const fs::path& run) {
  std::error_code ignored;
  if (is_run_id(run.filename().native()) && !fs::is_symlink(run, ignored)) return run.filename();
  std::string name = fs::weakly_canonical(run, ignored).filename();
  const std::string id = is_run_id(name) ? "" : recorded_id(run);
  return id.empty() ? name : id;
}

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
  std::optional<FileBlock> block = blocks.next();
  const auto record = block ? take_record(block->payload) : std::nullopt;
  return record && record->is<Note>() ? record->as<Note>() : std::nullopt;
}

std::optional<ProcessNote> read_process_note(const fs::path& log) {
  try {
    const std::optional<Note> note = read_first_note(log);
    return note ? from_note<ProcessNote>(*note) : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

std::optional<std::pair<int, int>> parse_log_name(std::string_view name) {
  const std::optional<int> attempt = take_number_after("attempt", name);
  const std::optional<int> rank = take_number_after("-rank", name);
  if (!attempt || !rank || name != kLogExtension) return std::nullopt;
  return std::pair(*attempt, *rank);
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

std::vector<LogFile> list_logs(const RunFiles& run) {
  std::map<std::pair<int, int>, fs::path> paths;
  for (const fs::path& directory : run.directories) {
    for (const fs::path& path : entries_of(directory)) {
      const auto process = parse_log_name(path.filename().native());
      if (!process || (run.only_rank && process->second != run.only_rank)) continue;
      const auto [known, is_new] = paths.try_emplace(*process, path);
      std::error_code ignored;
      if (!is_new && fs::file_size(path, ignored) > fs::file_size(known->second, ignored)) {
        known->second = path;
      }
    }
  }
  std::vector<LogFile> logs;
  logs.reserve(paths.size());
  for (auto& [key, path] : paths) logs.push_back({key.first, key.second, std::move(path)});
  return logs;
}

std::vector<fs::path> list_runs(const fs::path& directory) {
  std::vector<fs::path> paths = entries_of(directory);
  // What `move_attempt` leaves behind is a second name for a run, not a run.
  std::erase_if(paths, [](const fs::path& path) {
    std::error_code error;
    const fs::path target = fs::read_symlink(path, error);
    return !error && !target.has_parent_path();
  });
  return newest_first(paths);
}

bool move_attempt(const LogFile& log, const std::string& run_id) {
  const fs::path own = log.path.parent_path();
  const fs::path shared = own.parent_path() / run_id;
  const fs::path link = own.string() + ".link";
  std::error_code error;
  if (list_logs(own).size() != 1 || fs::exists(shared / log.path.filename(), error)) return false;
  fs::create_directories(shared, error);
  if (!error) fs::create_directory_symlink(run_id, link, error);
  if (error) return false;
  move_entries(own, shared);
  const bool is_moved = fs::remove(own, error);
  if (is_moved) fs::rename(link, own, error);
  fs::remove(link, error);
  return is_moved;
}

fs::path find_run(const fs::path& path) { return gather_run(path).directory(); }

RunFiles gather_run(std::span<const fs::path> paths) {
  std::vector<std::vector<fs::path>> found;
  std::vector<fs::path> newest;
  for (const fs::path& path : paths) newest.push_back(found.emplace_back(runs_meant_by(path))[0]);
  const fs::path latest = newest.size() > 1 ? newest_first(newest).at(0) : newest.at(0);
  const std::string id = id_of_run(latest);

  RunFiles run(latest);
  run.chosen_from = count_runs(found);
  for (std::size_t i = 0; i < paths.size(); ++i) {
    std::erase_if(found[i],
                  [&](const fs::path& other) { return other != latest && id_of_run(other) != id; });
    if (found[i].empty()) {
      throw Error(several_runs(paths, run.chosen_from) + ", and '" + paths[i].string() +
                  "' holds no part of run " + id +
                  ", the newest; give one run, or one job's nodes");
    }
    for (const fs::path& part : found[i]) {
      const auto is_same = [&part](const fs::path& known) {
        std::error_code ignored;
        return fs::equivalent(known, part, ignored);
      };
      if (std::ranges::none_of(run.directories, is_same)) run.directories.push_back(part);
    }
  }
  if (run.directories.size() > 1) {
    std::ranges::stable_sort(run.directories, {}, [](const fs::path& part) {
      std::pair order(0, 0);
      for (const LogFile& log : list_logs(part)) order = std::min(order, {-log.attempt, log.rank});
      return order;
    });
  }
  return run;
}

}  // namespace stepscope::store
