#include "export/timing.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <map>

#include "analyze/throughput.hpp"
#include "base/units.hpp"
#include "store/launch_log.hpp"
#include "store/process_log.hpp"
#include "store/series.hpp"
#include "system/launch_channel.hpp"

namespace stepscope::present {
namespace {

/// A JSON number that Python reads back as a float.
std::string number(std::optional<double> value) {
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
    return R"("total_duration_seconds": )" + number(static_cast<double>(microseconds) / 1e6);
  }
};

std::string total_runtime(Interval whole) {
  return line("total_runtime", whole.ends() + ", " + whole.duration());
}

Interval interval_of(const store::LaunchNote& launch) {
  return {launch.wall_ns, wrapping_add(launch.wall_ns, launch.duration_ns)};
}

Interval interval_of(const store::ProcessLog& log) {
  return {log.process.wall_ns,
          wrapping_add(log.process.wall_ns, log.end ? log.end->time_ns : log.last_seen_ns)};
}

std::string training_timing(const store::LogFile& file, const store::ProcessLog& log) {
  std::optional<double> train_runtime;
  store::for_each_point(file, [&](const std::string& name, const store::Point& point) {
    if (name == "train_runtime") train_runtime = point.value;
  });
  Interval training = interval_of(log);
  training.start_wall_ns = wrapping_add(training.start_wall_ns, log.process.opened_ns);
  return line("training_timing",
              fmt::format(R"({}, "timestamp": "{}", {}, "train_runtime": {})", training.ends(),
                          format_local_time(training.end_wall_ns), training.duration(),
                          number(train_runtime)));
}

std::string loss_lines(const store::LogFile& file, const store::ProcessLog& log) {
  struct Loss {
    std::string_view record;
    store::Point point;
  };
  std::vector<Loss> losses;
  std::map<std::int64_t, double> epochs;
  store::for_each_point(file, [&](const std::string& name, const store::Point& point) {
    if (name == "epoch") epochs[point.step] = std::nearbyint(point.value * 100) / 100;
    if (name == "loss") losses.push_back({"training_loss", point});
    if (name == "eval_loss") losses.push_back({"validation_loss", point});
  });
  std::string text;
  for (const auto& [record, point] : losses) {
    const auto epoch = epochs.find(point.step);
    text += line(record,
                 fmt::format(R"("epoch": {}, "step": {}, "timestamp": "{}", "value": {})",
                             epoch != epochs.end() ? number(epoch->second) : "null", point.step,
                             format_local_time(wrapping_add(log.process.wall_ns, point.time_ns)),
                             number(point.value)));
  }
  return text;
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

std::string timing_lines(const store::RunFiles& run) {
  std::string text;
  Interval whole{INT64_MAX, 0};
  for (const store::LogFile& file : store::list_logs(run)) {
    const store::ProcessLog log = store::read_process_log(file);
    if (file.rank == 0) text += loss_lines(file, log);
    text += training_timing(file, log);
    const Interval own = interval_of(log);
    whole = {std::min(whole.start_wall_ns, own.start_wall_ns),
             std::max(whole.end_wall_ns, own.end_wall_ns)};
  }
  const std::vector<store::LaunchNote> launches = store::read_launches(run);
  for (const store::LaunchNote& launch : launches) text += total_runtime(interval_of(launch));
  return launches.empty() ? text + total_runtime(whole) : text;
}

void append_process_timing(const store::LogFile& file, const std::filesystem::path& timing_log) {
  const store::ProcessLog log = store::read_process_log(file);
  const bool supervised = system::announce({system::kTimingLogAnnouncement, timing_log});
  append_lines(timing_log,
               training_timing(file, log) +
                   (supervised || file.rank != 0 ? "" : total_runtime(interval_of(log))));
}

void append_launch_timing(const store::LaunchNote& launch,
                          const std::filesystem::path& timing_log) {
  append_lines(timing_log, total_runtime(interval_of(launch)));
}

}  // namespace stepscope::present
