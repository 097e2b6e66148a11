#include "record/attempt.hpp"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>

#include "record/journal.hpp"
#include "record/secrets.hpp"
#include "store/layout.hpp"
#include "store/process_log.hpp"
#include "system/filesystem.hpp"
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
  const auto matches = [step](const store::CheckpointNote& saved) { return saved.step == step; };
  return std::ranges::any_of(store::list_logs(run), [&](const store::LogFile& file) {
    try {
      return file.rank == 0 &&
             std::ranges::any_of(store::read_process_log(file).checkpoints, matches);
    } catch (const Error&) {
      return false;
    }
  });
}

fs::path choose_run(const fs::path& directory, const AttemptOptions& options) {
  if (!options.run_id.empty()) return directory / options.run_id;
  if (const std::optional<std::int64_t> step = options.run.resume_from_step) {
    if (!store::list_logs(directory).empty()) return directory;
    const std::vector<fs::path> runs = store::list_runs(directory);
    if (runs.size() > 1) {
      for (const fs::path& run : runs) {
        if (saved_checkpoint(run, *step)) return run;
      }
    }
    if (!runs.empty()) return runs.front();
  }
  return directory / store::new_run_id(wall_ns());
}

/// Creates the log of this rank's next attempt. Exclusive creation settles a race without a lock.
store::File create_log(const fs::path& run, store::ProcessNote& process) {
  process.attempt = 1;
  for (const store::LogFile& log : store::list_logs(run)) {
    if (log.rank == process.rank) process.attempt = log.attempt + 1;
  }
  std::error_code error;
  if (fs::create_directories(run, error); error) {
    errno = error.value();
    return {};
  }
  for (;; ++process.attempt) {
    store::File file = store::File::create(store::log_path(run, process.attempt, process.rank),
                                           O_WRONLY | O_APPEND, 0666);
    if (file || errno != EEXIST) return file;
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
  const system::Placement placement = system::placement_from_environment();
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

Attempt begin_attempt(const fs::path& directory, const AttemptOptions& options) {
  check(directory, options.run);
  const std::string config = redact_config(options.run.config_json);
  store::ProcessNote process = describe_process(options);

  // Absolute, since the program may change its working directory.
  fs::path run = choose_run(fs::absolute(directory).lexically_normal(), options);
  if (!run.has_filename()) run = run.parent_path();
  process.run_id = run.filename();
  store::File file = create_log(run, process);
  const int error = file ? 0 : errno;

  const fs::path log = store::log_path(run, process.attempt, process.rank);
  const bool mapped = file && options.allow_mapped_ring && system::is_safe_to_map(run);
  auto ring = std::make_unique<store::Ring>(mapped ? store::ring_path_of(log) : fs::path(),
                                            Journal::kRingBytes);
  process.ring = ring->is_mapped() ? "mapped" : "memory";

  const AttemptClock clock{process.monotonic_ns};
  auto writer = std::make_shared<Writer>(std::move(file), log, std::move(ring), clock);
  if (error != 0) writer->warn_once(store::describe_errno(error));
  std::string records;
  store::append_record(records, store::to_note(process));
  store::append_record(records, store::Note{std::string(store::kConfigKind), config});
  writer->open(records);
  return {run, process.rank, clock, std::move(writer)};
}

}  // namespace stepscope::record
