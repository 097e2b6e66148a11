#include "record/attempt.hpp"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>

#include "base/secrets.hpp"
#include "record/journal.hpp"
#include "store/layout.hpp"
#include "store/record_reader.hpp"
#include "system/filesystem.hpp"
#include "system/launch_channel.hpp"
#include "system/launcher.hpp"
#include "system/process.hpp"

namespace stepscope::record {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMaxCommandBytes = std::size_t{1} << 20;

void check(const fs::path& directory, const RunOptions& options) {
  if (directory.empty()) throw Error("the run's directory is empty; name one, such as 'runs/a'");
  if (options.resume_from_step.value_or(0) < 0) {
    throw Error("resume_from_step is negative; pass the number of the last completed step");
  }
  if (std::ranges::any_of(options.scan_steps, [](std::int64_t step) { return step < 1; })) {
    throw Error("scan_step is below 1; steps are numbered from 1");
  }
  if (!(options.finish_timeout_s >= 0)) {
    throw Error("finish_timeout_s is negative or not a number; pass the seconds to wait");
  }
  std::error_code error;
  fs::path existing = directory;
  while (!fs::exists(existing, error) && existing.has_relative_path()) {
    existing = existing.parent_path();
  }
  if (!existing.empty() && !fs::is_directory(existing, error)) {
    throw Error("'" + existing.string() + "' is a file; name a directory to record into");
  }
}

bool saved_checkpoint(const fs::path& run, std::int64_t step) {
  const auto has_note = [step](store::RecordReader reader) {
    while (const std::optional<store::RawRecord> raw = reader.next()) {
      const auto note = raw->is<store::Note>() ? raw->as<store::Note>() : std::nullopt;
      const auto saved = note ? store::from_note<store::CheckpointNote>(*note) : std::nullopt;
      if (saved && saved->step == step) return true;
    }
    return false;
  };
  const std::vector<store::LogFile> logs = store::list_logs(run);
  const int lowest = logs.empty() ? 0 : std::ranges::min(logs, {}, &store::LogFile::rank).rank;
  return std::ranges::any_of(logs, [&](const store::LogFile& file) {
    try {
      return file.rank == lowest && has_note(store::RecordReader(file.path));
    } catch (const Error&) {
      return false;
    }
  });
}

/// The run that this attempt continues, if any.
std::optional<fs::path> run_to_join(const fs::path& directory, const AttemptOptions& options) {
  const std::optional<std::int64_t> step = options.run.resume_from_step;
  const bool is_run_itself = step && !store::list_logs(directory).empty();
  if (!options.run_id.empty() && !is_run_itself) return directory / options.run_id;
  return step ? run_to_resume(directory, *step) : std::nullopt;
}

struct CreatedLog {
  store::LogFile name;
  File file;
  int error = 0;
};

CreatedLog create_log(const fs::path& run, int attempt, int rank) {
  CreatedLog log{{attempt, rank, store::log_path(run, attempt, rank)}, {}};
  std::error_code error;
  fs::create_directories(run, error);
  log.file = File::create(log.name.path, O_WRONLY | O_APPEND, 0666);
  if (!log.file)
    log.error = error && errno == ENOENT && error.value() != EEXIST ? error.value() : errno;
  return log;
}

/// Exclusive creation settles a race for an attempt's number without a lock.
CreatedLog create_next_log(const fs::path& directory, const AttemptOptions& options,
                           const store::ProcessNote& process) {
  std::optional<fs::path> run = run_to_join(directory, options);
  if (!run) {
    run = directory / system::claim_run_id(process.rank, process.world_size)
                          .value_or(store::new_run_id(wall_ns()));
  }
  int attempt = std::max(options.attempt, 1);
  for (const store::LogFile& log : store::list_logs(*run)) {
    if (log.rank == process.rank) attempt = std::max(attempt, log.attempt + 1);
  }
  for (;; ++attempt) {
    CreatedLog log = create_log(*run, attempt, process.rank);
    if (log.error != EEXIST) return log;
  }
}

std::vector<std::string> command_to_keep() {
  std::vector<std::string> command = redact_arguments(system::command_line());
  std::size_t bytes = 0;
  std::erase_if(command, [&](const std::string& word) {
    bytes += word.size() + 1;
    return bytes > kMaxCommandBytes;
  });
  return command;
}

store::ProcessNote describe_process(const AttemptOptions& options) {
  // A forked child inherits the flag, and rightly: it did not pay for its parent's start-up.
  static std::atomic<bool> has_run{false};
  const bool owns_startup = !has_run.exchange(true) && options.is_script && injected_time_ns < 0;
  const std::int64_t age_ns = owns_startup ? system::process_age_ns().value_or(0) : 0;
  const system::Placement placement =
      options.placement.value_or(system::placement_from_environment());
  const system::ProcessIdentity identity = system::this_process();
  return {.rank = placement.rank,
          .local_rank = placement.local_rank,
          .world_size = placement.world_size,
          .host = system::host_name(),
          .pid = identity.pid,
          .pid_scope = identity.pid_scope,
          .start_ticks = identity.start_ticks,
          .wall_ns = wall_ns() - age_ns,
          .monotonic_ns = monotonic_ns() - age_ns,
          .opened_ns = age_ns,
          .resumed_from_step = options.run.resume_from_step.value_or(0),
          .version = std::string(version()),
          .command = command_to_keep()};
}

}  // namespace

std::optional<fs::path> run_to_resume(const fs::path& directory, std::int64_t step) {
  if (!store::list_logs(directory).empty()) return directory;
  const std::vector<fs::path> runs = store::list_runs(directory);
  for (const fs::path& run : runs) {
    if (runs.size() == 1 || saved_checkpoint(run, step)) return run;
  }
  return runs.empty() ? std::nullopt : std::optional(runs.front());
}

Attempt begin_attempt(const fs::path& directory, const AttemptOptions& options) {
  check(directory, options.run);
  const std::string config = redact_config(options.run.config_json);
  store::ProcessNote process = describe_process(options);

  // Absolute, since the program may change its working directory.
  fs::path absolute = fs::absolute(directory).lexically_normal();
  if (!absolute.has_filename()) absolute = absolute.parent_path();
  CreatedLog log = create_next_log(absolute, options, process);
  const fs::path run = log.name.path.parent_path();
  process.run_id = run.filename();
  process.attempt = log.name.attempt;

  const bool mapped = log.file && options.allow_mapped_ring && system::is_safe_to_map(run);
  auto ring = std::make_unique<store::Ring>(
      mapped ? store::ring_path_of(log.name.path) : fs::path(), Journal::kRingBytes);
  process.ring = ring->is_mapped() ? "mapped" : "memory";

  std::string records;
  store::append_record(records, store::to_note(process));
  store::append_record(records, store::Note{std::string(store::kConfigKind), config});
  if (process.rank == 0) {
    const std::string environment = environment_json(options.software);
    store::append_record(records, store::Note{std::string(store::kEnvironmentKind), environment});
    write_config_file(run, process, config, environment);
  }
  const AttemptClock clock{process.monotonic_ns};
  auto writer =
      std::make_shared<Writer>(std::move(log.file), log.name.path, std::move(ring), clock);
  if (log.error != 0) writer->warn_once(describe_errno(log.error));
  writer->open(records);
  system::announce({system::kRunAnnouncement, run});
  return {log.name, process.world_size, clock, std::move(writer)};
}

}  // namespace stepscope::record
