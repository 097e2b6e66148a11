#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cmath>

#include "present/formats/formats.hpp"
#include "system/launch_channel.hpp"

namespace stepscope::present {
namespace {

/// A JSON number that Python reads back as a float.
std::string python_float(std::optional<double> value) {
  if (!value || !std::isfinite(*value)) return "null";
  const std::string text = fmt::format("{}", *value);
  return text.find_first_of(".e") == std::string::npos ? text + ".0" : text;
}

/// Keys are sorted and spaced as json.dumps(sort_keys=True) does.
std::string line(std::string_view name, const std::string& data) {
  return fmt::format("{{\"data\": {{{}}}, \"name\": \"{}\"}}\n", data, name);
}

struct Interval {
  std::int64_t start_wall_ns;
  std::int64_t end_wall_ns;

  [[nodiscard]] std::string ends() const {
    return fmt::format(R"("end_time": "{}", "start_time": "{}")", format_local_time(end_wall_ns),
                       format_local_time(start_wall_ns));
  }
  [[nodiscard]] std::string duration() const {
    const std::int64_t microseconds = end_wall_ns / 1000 - start_wall_ns / 1000;
    return R"("total_duration_seconds": )" + python_float(static_cast<double>(microseconds) / 1e6);
  }
};

std::string total_runtime(Interval whole) {
  return line("total_runtime", whole.ends() + ", " + whole.duration());
}

Interval interval_of(const steps::LaunchNote& launch) {
  return {launch.wall_ns, wrapping_add(launch.wall_ns, launch.duration_ns)};
}

Interval interval_of(const steps::ProcessLog& log) {
  return {log.process.wall_ns, log.wall_ns_at(log.end_ns())};
}

std::string training_timing(const steps::LogFile& file, const steps::ProcessLog& log) {
  std::optional<double> train_runtime;
  steps::PointReader points(file);
  while (const std::optional<steps::Point> point = points.next()) {
    if (point->name == "train_runtime") train_runtime = point->value;
  }
  Interval training = interval_of(log);
  training.start_wall_ns = wrapping_add(training.start_wall_ns, log.process.opened_ns);
  return line("training_timing",
              fmt::format(R"({}, "timestamp": "{}", {}, "train_runtime": {})", training.ends(),
                          format_local_time(training.end_wall_ns), training.duration(),
                          python_float(train_runtime)));
}

/// A loss waits until another step's values come, since its epoch may be logged after it.
void write_losses(const steps::LogFile& file, const steps::ProcessLog& log, TextSink& out) {
  constexpr std::size_t kMostWaiting = 1024;
  std::vector<steps::Point> losses;
  std::optional<steps::Point> epoch;
  const auto write_waiting = [&] {
    for (const steps::Point& loss : std::exchange(losses, {})) {
      const bool has_epoch = epoch && epoch->step == loss.step;
      out.add(line(
          loss.name,
          fmt::format(R"("epoch": {}, "step": {}, "timestamp": "{}", "value": {})",
                      has_epoch ? python_float(std::nearbyint(epoch->value * 100) / 100) : "null",
                      loss.step, format_local_time(log.wall_ns_at(loss.time_ns)),
                      python_float(loss.value))));
    }
  };
  steps::PointReader points(file);
  while (std::optional<steps::Point> point = points.next()) {
    if (!losses.empty() && (losses[0].step != point->step || losses.size() == kMostWaiting))
      write_waiting();
    if (point->name == "epoch") epoch = point;
    if (point->name != "loss" && point->name != "eval_loss") continue;
    point->name = point->name == "loss" ? "training_loss" : "validation_loss";
    losses.push_back(*point);
  }
  write_waiting();
}

/// One write() to a file opened for appending, so that ranks' lines do not mix.
void append_lines(const std::filesystem::path& path, std::string lines) {
  std::error_code ignored;
  std::filesystem::create_directories(path.parent_path(), ignored);
  const File file(::open(path.c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (struct stat status{}; file && ::fstat(file.fd(), &status) == 0 && status.st_size > 0) {
    std::string last;
    file.read(static_cast<std::uint64_t>(status.st_size) - 1, 1, last);
    if (last != "\n") lines.insert(0, "\n");
  }
  if (std::string_view rest = lines; !file || !file.write(rest)) {
    const std::string cause = describe_errno(errno);
    throw Error("cannot append to '" + path.string() + "': " + cause +
                "; 'stepscope export --to timing' gives the same records");
  }
}

}  // namespace

void write_timing(const steps::RunFiles& run, TextSink& out) {
  Interval whole{INT64_MAX, 0};
  for (const steps::LogFile& file : steps::list_logs(run)) {
    const steps::ProcessLog log = steps::read_process_log(file);
    if (file.rank == 0) write_losses(file, log, out);
    out.add(training_timing(file, log));
    const Interval own = interval_of(log);
    whole = {std::min(whole.start_wall_ns, own.start_wall_ns),
             std::max(whole.end_wall_ns, own.end_wall_ns)};
  }
  const std::vector<steps::LaunchNote> launches = steps::read_launches(run);
  for (const steps::LaunchNote& launch : launches) out.add(total_runtime(interval_of(launch)));
  if (launches.empty()) out.add(total_runtime(whole));
}

void append_process_timing(const steps::LogFile& file, const std::filesystem::path& timing_log) {
  const steps::ProcessLog log = steps::read_process_log(file);
  const bool supervised = system::announce({system::kTimingLogAnnouncement, timing_log});
  append_lines(timing_log,
               training_timing(file, log) +
                   (supervised || file.rank != 0 ? "" : total_runtime(interval_of(log))));
}

void append_launch_timing(const steps::LaunchNote& launch,
                          const std::filesystem::path& timing_log) {
  append_lines(timing_log, total_runtime(interval_of(launch)));
}

}  // namespace stepscope::present
