#include "store/layout.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdio>
#include <ctime>
#include <map>
#include <optional>
#include <random>
#include <tuple>

#include "base/limits.hpp"
#include "store/blocks.hpp"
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
  try {
    const auto note = logs.empty() ? std::nullopt : read_first_note(logs[0].path);
    const auto process = note ? from_note<ProcessNote>(*note) : std::nullopt;
    return process ? process->run_id : "";
  } catch (const Error&) {
    return {};
  }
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

/// Never empty.
std::vector<fs::path> runs_meant_by(const fs::path& path) {
  const std::string name = "'" + path.string() + "'";
  const std::string remedy =
      "; pass the directory that was given to stepscope.start, or the Trainer's output_dir";
  std::error_code error;
  const fs::directory_iterator probe(path, error);
  if (error == std::errc::no_such_file_or_directory) throw Error(name + " does not exist" + remedy);
  if (error == std::errc::not_a_directory) throw Error(name + " is a file, not a run" + remedy);
  if (error)
    throw Error("cannot read " + name + ": " + error.message() + "; check its permissions");

  if (!list_logs(path).empty()) return {path};
  std::vector<fs::path> runs = runs_in(path);
  if (!runs.empty()) return runs;
  for (const fs::path& inner : entries_of(path))
    std::ranges::move(runs_in(inner), std::back_inserter(runs));
  runs = newest_first(runs);
  if (runs.empty()) throw Error(name + " holds no stepscope run" + remedy);
  return runs;
}

/// A run's directory is named by its id, but a copy of it need not be.
std::string id_of_run(const fs::path& run) {
  std::string name = fs::weakly_canonical(run).filename();
  const bool looks_like_id = name.size() >= 22 && name[8] == '-' && name[15] == '-';
  const std::string id = looks_like_id ? "" : recorded_id(run);
  return id.empty() ? name : id;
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
  std::optional<FileBlock> block = blocks.next();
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

std::vector<LogFile> list_logs(const RunFiles& run) {
  std::map<std::pair<int, int>, fs::path> paths;
  for (const fs::path& directory : run.directories) {
    for (const fs::path& path : entries_of(directory)) {
      const std::string name = path.filename();
      std::string_view rest = name;
      const std::optional<int> attempt = take_number_after("attempt", rest);
      const std::optional<int> rank = take_number_after("-rank", rest);
      if (!attempt || !rank || rest != kLogExtension) continue;
      if (run.only_rank && rank != run.only_rank) continue;
      const auto [known, is_new] = paths.try_emplace({*attempt, *rank}, path);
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
  for (std::size_t i = 0; i < paths.size(); ++i) {
    std::erase_if(found[i],
                  [&](const fs::path& other) { return other != latest && id_of_run(other) != id; });
    if (found[i].empty()) {
      throw Error("'" + paths[i].string() + "' holds no part of run " + id +
                  ", the newest; give the directories of one job's nodes");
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
