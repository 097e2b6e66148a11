#include "export/perfetto.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "analyze/clock_skew.hpp"
#include "analyze/step_memory.hpp"
#include "analyze/throughput.hpp"
#include "base/json.hpp"
#include "store/process_log.hpp"

namespace stepscope::present {
namespace {

using store::StepField;

constexpr std::size_t kWriteBytes = std::size_t{64} << 10;

enum class Track : std::uint8_t { steps = 1, outside = 2 };

struct Interval {
  std::int64_t begin_ns = 0;
  std::int64_t end_ns = 0;
};

/// Where each step lies, with its tail. Slices on a track must not overlap, whatever a file holds.
std::vector<Interval> place_steps(const store::ProcessLog& log) {
  std::vector<Interval> places;
  for (const store::Step& step : log.steps) {
    const std::int64_t begin_ns =
        std::max(step.begin_ns, places.empty() ? 0 : places.back().begin_ns);
    if (!places.empty()) places.back().end_ns = std::min(places.back().end_ns, begin_ns);
    places.push_back({begin_ns, std::max({begin_ns, step.end_ns,
                                          wrapping_add(begin_ns, duration_ns(step.figures))})});
  }
  return places;
}

Json step_arguments(const store::Step& step, int attempt) {
  Json arguments = {{"step", step.number}, {"attempt", attempt}};
  if (step.outcome == store::StepOutcome::skipped) arguments["skipped"] = true;
  if (step.outcome == store::StepOutcome::unfinished) arguments["unfinished"] = true;
  for (store::PhaseId phase = 0; phase < store::kStepPhaseCount; ++phase) {
    arguments[std::string(store::kPhaseNames[phase]) + "_s"] =
        analyze::to_seconds(step.figures.or_zero(store::time_field(phase)));
  }
  if (const auto tokens = step.figures.get(StepField::real_tokens)) arguments["tokens"] = *tokens;
  return arguments;
}

class TraceWriter {
 public:
  TraceWriter(const TextSink& out, std::int64_t origin_us) : out_(out), origin_us_(origin_us) {}

  void add(const store::ProcessLog& log) {
    rank_ = log.process.rank;
    // An attempt follows the one before it, even if the wall clock was set back between them.
    const auto [last, is_new] = last_us_.try_emplace(rank_, 0);
    offset_us_ = std::max(log.process.wall_ns / 1000 - origin_us_, last->second);
    if (is_new) name_tracks(log);
    const std::vector<Interval> places = place_steps(log);
    add_steps(log, places);
    add_spans(log);
    add_memory(log, places);
    for (const store::Sample& sample : log.samples) {
      if (const auto bytes = sample.figures.get(store::SampleField::rss_bytes)) {
        counter("process bytes", sample.time_ns, {{"resident", *bytes}});
      }
    }
  }

  void finish() && { out_(unwritten_ + "\n]}\n"); }

 private:
  void event(const std::string& name, const char* type, Json fields) {
    fields["name"] = name;
    fields["ph"] = type;
    fields["pid"] = rank_ + 1;  // Viewers take process 0 for the kernel's idle task.
    unwritten_.append(std::exchange(separator_, ",\n")).append(dump_json(fields));
    if (unwritten_.size() >= kWriteBytes) out_(std::exchange(unwritten_, {}));
  }

  /// Viewers expect a thread's id to be unique in the whole trace.
  [[nodiscard]] std::int64_t id_of(Track track) const {
    return static_cast<std::int64_t>(track) * 10'000'000 + rank_;
  }

  /// Whole microseconds, so that rounding cannot make a slice stick out of its parent.
  std::int64_t time_us(std::int64_t ns) {
    const std::int64_t us = offset_us_ + std::max<std::int64_t>(ns, 0) / 1000;
    last_us_[rank_] = std::max(last_us_[rank_], us);
    return us;
  }

  void slice(const std::string& name, const char* category, Track track, Interval interval,
             Json arguments = Json::object()) {
    const std::int64_t begin_us = time_us(interval.begin_ns);
    event(name, "X",
          {{"cat", category},
           {"tid", id_of(track)},
           {"ts", begin_us},
           {"dur", time_us(interval.end_ns) - begin_us},
           {"args", std::move(arguments)}});
  }

  void counter(const std::string& name, std::int64_t time_ns, Json values) {
    event(name, "C", {{"ts", time_us(time_ns)}, {"args", std::move(values)}});
  }

  void name_tracks(const store::ProcessLog& log) {
    const std::string host = log.process.host.empty() ? "" : " (" + log.process.host + ")";
    event("process_name", "M", {{"args", {{"name", "rank " + std::to_string(rank_) + host}}}});
    event("thread_name", "M", {{"tid", id_of(Track::steps)}, {"args", {{"name", "steps"}}}});
    event("thread_name", "M",
          {{"tid", id_of(Track::outside)}, {"args", {{"name", "outside steps"}}}});
  }

  void add_steps(const store::ProcessLog& log, const std::vector<Interval>& places) {
    std::set<std::int64_t> scanned;
    for (const store::Mark& mark : log.marks) scanned.insert(mark.step);
    for (std::size_t i = 0; i < places.size(); ++i) {
      const store::Step& step = log.steps[i];
      slice("step " + std::to_string(step.number), "step", Track::steps, places[i],
            step_arguments(step, log.process.attempt));
      if (scanned.contains(step.number)) add_phases(log, step.number, places[i]);
    }
  }

  void add_phases(const store::ProcessLog& log, std::int64_t step, Interval rest) {
    for (auto mark = log.marks.begin(); mark != log.marks.end();) {
      const auto next = std::find_if(mark, log.marks.end(), [&](const store::Mark& later) {
        return later.step != mark->step || later.phase != mark->phase;
      });
      const Interval phase{
          std::max(mark->time_ns, rest.begin_ns),
          next == log.marks.end() ? rest.end_ns : std::min(next->time_ns, rest.end_ns)};
      if (mark->step == step && phase.begin_ns < phase.end_ns) {
        slice(log.phase_name(mark->phase), "phase", Track::steps, phase);
        rest.begin_ns = phase.end_ns;
      }
      mark = next;
    }
  }

  /// A long phase was recorded in pieces, which are joined here.
  void add_spans(const store::ProcessLog& log) {
    std::int64_t free_from_ns = 0;
    for (auto span = log.spans.begin(); span != log.spans.end();) {
      const store::PhaseId phase = span->phase;
      Interval whole{span->begin_ns, span->begin_ns};
      for (; span != log.spans.end() && span->phase == phase && span->begin_ns == whole.end_ns;
           ++span) {
        whole.end_ns = wrapping_add(whole.end_ns, span->duration_ns);
      }
      whole.begin_ns = std::max(whole.begin_ns, free_from_ns);
      if (whole.begin_ns >= whole.end_ns) continue;
      slice(log.phase_name(phase), "phase", Track::outside, whole);
      free_from_ns = whole.end_ns;
    }
  }

  /// The time of a peak is not recorded, so each is shown for the length of its step.
  void add_memory(const store::ProcessLog& log, const std::vector<Interval>& places) {
    const std::map<std::int64_t, store::Memory> peaks = analyze::memory_by_step(log);
    for (std::size_t i = 0; i < places.size(); ++i) {
      const auto peak = peaks.find(log.steps[i].number);
      if (peak == peaks.end()) continue;
      Json bytes = Json::object();
      for (std::size_t category = 0; category < store::kCategoryNames.size(); ++category) {
        bytes[store::kCategoryNames[category]] = peak->second.at_peak[category];
      }
      counter("peak bytes", places[i].begin_ns, std::move(bytes));
    }
  }

  const TextSink& out_;
  std::string unwritten_ = R"({"displayTimeUnit":"ms","traceEvents":[)";
  std::int64_t origin_us_;
  const char* separator_ = "\n";
  std::map<int, std::int64_t> last_us_;  ///< By rank.
  std::int64_t offset_us_ = 0;           ///< Of the attempt that is being written.
  int rank_ = 0;
};

}  // namespace

void write_perfetto(const store::RunFiles& run, const TextSink& out) {
  const std::vector<store::LogFile> files = store::list_logs(run);
  const auto for_each_log = [&files](const auto& visit) {
    std::map<int, analyze::ClockAligner> clocks;  // By attempt.
    for (const store::LogFile& file : files) {
      store::ProcessLog log = store::read_process_log(file);
      clocks[file.attempt].align(log);
      visit(log);
    }
  };
  std::optional<std::int64_t> origin_ns;
  for_each_log([&origin_ns](const store::ProcessLog& log) {
    const std::int64_t wall_ns = log.process.wall_ns;
    if (wall_ns > 0) origin_ns = std::min(origin_ns.value_or(wall_ns), wall_ns);
  });
  TraceWriter trace(out, origin_ns.value_or(0) / 1000);
  for_each_log([&trace](const store::ProcessLog& log) { trace.add(log); });
  std::move(trace).finish();
}

}  // namespace stepscope::present
