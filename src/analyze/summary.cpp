#include "analyze/summary.hpp"

#include <algorithm>
#include <chrono>
#include <map>
#include <span>

#include "analyze/gaps.hpp"
#include "analyze/launch.hpp"
#include "analyze/resources.hpp"
#include "analyze/status.hpp"
#include "analyze/throughput.hpp"
#include "store/process_log.hpp"

namespace stepscope::analyze {
namespace {

/// A step as the whole job saw it.
struct JobStep {
  std::int64_t number = 0;
  bool skipped = false;
  double total_s = 0;  ///< Over the ranks that recorded it.
  int ranks = 0;
};

/// Ranks step together, so the nth completed step of each is the same step.
void merge_steps(std::vector<JobStep>& steps, const store::ProcessLog& log) {
  std::size_t index = 0;
  for (const store::Step& step : log.steps) {
    if (step.outcome == store::StepOutcome::unfinished) continue;
    if (index == steps.size()) steps.push_back({step.number});
    JobStep& merged = steps[index++];
    merged.skipped |= step.outcome == store::StepOutcome::skipped;
    merged.total_s += to_seconds(duration_ns(step.figures));
    ++merged.ranks;
  }
}

StepCounts count_steps(const std::vector<JobStep>& steps) {
  StepCounts counts;
  if (steps.empty()) return counts;
  std::vector<std::int64_t> numbers;
  std::vector<double> seconds;
  for (const JobStep& step : steps) {
    numbers.push_back(step.number);
    seconds.push_back(step.total_s / step.ranks);
  }
  std::ranges::sort(numbers);
  std::ranges::sort(seconds);
  counts.count = std::ssize(steps);
  counts.redone = std::ssize(std::ranges::unique(numbers));
  counts.skipped = std::ranges::count(steps, true, &JobStep::skipped);
  counts.median_s = (seconds[(seconds.size() - 1) / 2] + seconds[seconds.size() / 2]) / 2;
  return counts;
}

class Summarizer {
 public:
  void add_attempt(std::span<const store::LogFile> files, bool is_last) {
    // The heartbeat of an attempt that another has followed is never fresh.
    now_wall_ns_ =
        is_last ? std::chrono::system_clock::now().time_since_epoch() / std::chrono::nanoseconds(1)
                : INT64_MAX;
    AttemptSummary attempt;
    std::vector<JobStep> steps;
    for (const store::LogFile& file : files) {
      const store::ProcessLog log = store::read_process_log(file);
      if (&file == &files.front()) describe_run(attempt, log);
      add_status(attempt, log);
      add_figures(attempt, log);
      merge_steps(steps, log);
    }
    average_time(attempt.throughput, static_cast<int>(files.size()));
    if (!steps.empty()) {
      attempt.first_step = steps.front().number;
      attempt.last_step = steps.back().number;
    }
    steps_.insert(steps_.end(), steps.begin(), steps.end());
    accumulate(summary_.throughput, attempt.throughput);
    summary_.status = attempt.status;
    summary_.attempts.push_back(std::move(attempt));
  }

  Summary finish() && {
    summary_.steps = count_steps(steps_);
    for (auto& [number, rank] : ranks_) {
      accumulate(summary_.memory, rank.memory);
      summary_.ranks.push_back(std::move(rank));
    }
    add_remaining_gaps(summary_);
    return std::move(summary_);
  }

 private:
  /// The run is described by the lowest rank of its latest attempt.
  void describe_run(AttemptSummary& attempt, const store::ProcessLog& log) {
    attempt.number = log.process.attempt;
    if (!log.environment_json.empty()) summary_.environment_json = log.environment_json;
    attempt.start_wall_ns = log.process.wall_ns;
    summary_.world_size = log.process.world_size;
    if (!log.process.run_id.empty()) summary_.run_id = log.process.run_id;
    if (!log.process.command.empty()) summary_.command = log.process.command;
    if (!log.config_json.empty() && log.config_json != "{}") summary_.config_json = log.config_json;
    if (log.model) summary_.model = log.model;
  }

  void add_status(AttemptSummary& attempt, const store::ProcessLog& log) const {
    const Status status = status_of(log, now_wall_ns_);
    if (status <= attempt.status) return;
    attempt.status = status;
    attempt.reason = log.end ? log.end->reason : "";
    if (status == Status::running || !log.position) return;
    const store::Position& at = *log.position;
    attempt.ended_in = {log.process.rank, at.step,        log.phase_name(at.phase),
                        at.micro_batch,   at.batch_shape, last_known_memory(log)};
  }

  void add_figures(AttemptSummary& attempt, const store::ProcessLog& log) {
    const Throughput throughput = throughput_of(log, log.end ? log.end->time_ns : log.last_seen_ns);
    RankSummary& rank = ranks_[log.process.rank];
    rank.rank = log.process.rank;
    rank.host = log.process.host;
    accumulate(rank.throughput, throughput);
    accumulate(rank.memory, memory_of(log));
    accumulate(attempt.throughput, throughput);
    accumulate(summary_.system, system_use_of(log));
    add_gaps_of(summary_, log);
  }

  Summary summary_;
  std::map<int, RankSummary> ranks_;
  std::vector<JobStep> steps_;
  std::int64_t now_wall_ns_ = 0;
};

}  // namespace

Summary summarize(const std::filesystem::path& run) {
  const std::vector<store::LogFile> files = store::list_logs(run);
  if (files.empty()) {
    throw Error("'" + run.string() + "' holds no log any more; check that it was not moved");
  }
  Summarizer summarizer;
  for (auto first = files.begin(); first != files.end();) {
    const auto last = std::ranges::upper_bound(files, first->attempt, {}, &store::LogFile::attempt);
    summarizer.add_attempt({first, last}, last == files.end());
    first = last;
  }
  Summary summary = std::move(summarizer).finish();
  add_launches(summary, run);
  summary.artifacts = read_artifacts(run);
  if (summary.run_id.empty()) summary.run_id = run.filename();
  return summary;
}

}  // namespace stepscope::analyze
