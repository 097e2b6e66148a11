#include "analyze/summary.hpp"

#include <algorithm>
#include <chrono>
#include <map>
#include <span>
#include <tuple>

#include "analyze/clock_skew.hpp"
#include "analyze/communication.hpp"
#include "analyze/ending.hpp"
#include "analyze/findings.hpp"
#include "analyze/gaps.hpp"
#include "analyze/launch.hpp"
#include "analyze/log_queue.hpp"
#include "analyze/resources.hpp"
#include "analyze/scans.hpp"
#include "analyze/throughput.hpp"
#include "analyze/timeline.hpp"
#include "store/process_log.hpp"

namespace stepscope::analyze {
namespace {

/// The Trainer leaves a loss that is not finite out of its log, and then only the gradient norm
/// tells. A loss scaler makes that overflow now and then by design, so it must stay bad to count.
void keep_worst_loss(std::optional<BadLoss>& worst, const store::ProcessLog& log) {
  const auto badness = [](const store::LossHistory& of) {
    return std::tuple(of.bad_streak > 0, !of.is_gradient_norm, ~of.first_bad_step);
  };
  const bool last_was_skipped =
      !log.steps.empty() && log.steps.back().outcome == store::StepOutcome::skipped;
  for (const store::LossHistory& history : log.losses.all()) {
    const bool is_bad = history.is_gradient_norm ? history.bad_streak >= (last_was_skipped ? 20 : 2)
                                                 : history.bad_points > 0;
    if (is_bad && (!worst || badness(history) > badness(worst->history))) {
      worst = {log.process.rank, history};
    }
  }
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
    std::vector<RankState> states;
    summary_.bad_loss.reset();  // A resume may have gone back to before it.
    ClockAligner clocks;
    std::int64_t ranks_per_batch = 1;
    LogQueue logs(files);
    for (const store::LogFile& file : files) {
      store::ProcessLog& log = logs.next();
      clocks.align(log);
      if (&file == &files.front()) describe_run(attempt, log);
      ranks_per_batch = std::max(ranks_per_batch, log.ranks_per_batch());
      add_figures(attempt, log);
      add_collectives(summary_.collectives, log, 1 / static_cast<double>(files.size()));
      artifacts_.add(log);
      merge_steps(steps, log);
      states.push_back(ranks_[log.process.rank].state = state_of(log, now_wall_ns_));
    }
    explain_ending(attempt, states, steps);
    merge_ranks(attempt.throughput, std::ssize(files), ranks_per_batch);
    if (is_last) find_missing_ranks(files);
    if (!steps.empty()) {
      attempt.first_step = steps.front().number;
      attempt.last_step = steps.back().number;
    }
    summary_.timeline.insert(summary_.timeline.end(), steps.begin(), steps.end());
    accumulate(summary_.throughput, attempt.throughput);
    summary_.status = attempt.status;
    summary_.attempts.push_back(std::move(attempt));
  }

  Summary finish() && {
    summary_.steps = count_steps(summary_.timeline);
    for (auto& [number, rank] : ranks_) {
      accumulate(summary_.memory, rank.memory);
      summary_.memory.has_categories &= rank.memory.has_categories;
      summary_.ranks.push_back(std::move(rank));
    }
    summary_.artifacts = artifacts_.take();
    add_remaining_gaps(summary_);
    devices_.finish(summary_);
    flops_.finish(summary_);
    return std::move(summary_);
  }

 private:
  /// The run is described by the lowest rank of its latest attempt.
  void describe_run(AttemptSummary& attempt, const store::ProcessLog& log) {
    attempt.number = log.process.attempt;
    if (!log.environment_json.empty()) summary_.environment_json = log.environment_json;
    attempt.start_wall_ns = log.process.wall_ns;
    summary_.world_size = log.process.world_size;
    if (!log.process.run_id.empty() && (log.process.rank == 0 || summary_.run_id.empty())) {
      summary_.run_id = log.process.run_id;
    }
    if (!log.process.command.empty()) summary_.command = log.process.command;
    if (!log.config_json.empty() && log.config_json != "{}") summary_.config_json = log.config_json;
    if (log.model) summary_.model = log.model;
    if (!log.traits.empty()) summary_.traits = log.traits;
  }

  void find_missing_ranks(std::span<const store::LogFile> files) {
    for (int rank = 0; rank < summary_.world_size; ++rank) {
      if (!std::ranges::binary_search(files, rank, {}, &store::LogFile::rank)) {
        summary_.missing_ranks.push_back(rank);
      }
    }
  }

  void add_scans(const store::ProcessLog& log, const Memory& memory) {
    const std::int64_t bytes = memory.peak ? memory.peak->bytes : 0;
    if (log.scanned_modules.empty() || bytes <= scanned_process_bytes_) return;
    scanned_process_bytes_ = bytes;
    summary_.scans = scans_of(log);
  }

  void add_figures(AttemptSummary& attempt, const store::ProcessLog& log) {
    const Throughput throughput = throughput_of(log, log.end ? log.end->time_ns : log.last_seen_ns);
    RankSummary& rank = ranks_[log.process.rank];
    rank.rank = log.process.rank;
    rank.host = log.process.host;
    rank.attempt = log.process.attempt;
    accumulate(rank.throughput, as_one_of(throughput, log.ranks_per_batch()));
    add_collectives(rank.collectives, log, 1);
    const Memory memory = memory_of(log);
    accumulate(rank.memory, memory);
    rank.memory.has_categories &= log.has_categories();
    add_scans(log, memory);
    add_steady_steps(rank.steady, log);
    if (const auto growth = memory_growth_of(log)) rank.growth = growth;
    keep_worst_loss(summary_.bad_loss, log);
    accumulate(attempt.throughput, throughput);
    accumulate(summary_.system, system_use_of(log));
    devices_.add(log);
    flops_.add(log);
    add_gaps_of(summary_, log);
  }

  Summary summary_;
  ArtifactList artifacts_;
  DevicesTally devices_;
  FlopsTally flops_;
  std::map<int, RankSummary> ranks_;
  std::int64_t scanned_process_bytes_ = -1;
  std::int64_t now_wall_ns_ = 0;
};

}  // namespace

Summary summarize(const store::RunFiles& run) {
  const std::vector<store::LogFile> files = store::list_logs(run);
  if (files.empty()) {
    throw Error("'" + run.directory().string() +
                "' holds no log any more; check that it was not moved");
  }
  Summarizer summarizer;
  for (auto first = files.begin(); first != files.end();) {
    const auto last = std::ranges::upper_bound(files, first->attempt, {}, &store::LogFile::attempt);
    summarizer.add_attempt({first, last}, last == files.end());
    first = last;
  }
  Summary summary = std::move(summarizer).finish();
  add_launches(summary, run);
  summary.findings = find_all(summary);
  if (summary.run_id.empty()) summary.run_id = run.directory().filename();
  return summary;
}

}  // namespace stepscope::analyze
