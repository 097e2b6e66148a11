#include "analyze/ending.hpp"

#include <algorithm>
#include <array>
#include <limits>
#include <tuple>

#include "analyze/resources.hpp"
#include "analyze/statistics.hpp"
#include "analyze/status.hpp"
#include "analyze/throughput.hpp"

namespace stepscope::analyze {
namespace {

using store::id_of;

constexpr std::size_t kRecentSteps = 20;
/// Heartbeats come each second, so ranks that died together differ by less than this.
constexpr double kSilentS = 3;
/// A process that is alive and has had no heartbeat for this long is frozen.
constexpr double kFrozenS = 90;
constexpr double kPatienceInStepS = 10;
/// Loading, compiling, saving and evaluating may all be silent for minutes.
constexpr double kPatienceOutsideS = 600;

void add_recent_steps(RankState& state, const store::ProcessLog& log) {
  store::StepFigures sum;
  std::size_t count = 0;
  for (auto step = log.steps.rbegin(); step != log.steps.rend() && count < kRecentSteps; ++step) {
    if (step->outcome == store::StepOutcome::unfinished) continue;
    if (count++ == 0) state.last_step = step->number;
    sum.add(step->figures);
  }
  const double seconds = to_seconds(duration_ns(sum));
  if (seconds <= 0) return;
  state.recent_step_s = seconds / static_cast<double>(count);
  if (const auto tokens = sum.get(store::StepField::real_tokens)) {
    state.recent_tokens_per_second = static_cast<double>(*tokens) / seconds;
  }
}

/// Orders ranks by how far they got.
auto progress_of(const RankState& rank) {
  const Whereabouts& at = rank.at;
  if (at.step <= rank.last_step) {
    return std::tuple(at.step, std::numeric_limits<std::int64_t>::max(), std::ptrdiff_t{0});
  }
  // A fetch is for the next micro-batch, so it follows the passes of the one that is counted.
  constexpr std::array<std::string_view, 5> kOrder = {"forward", "backward", "other", "data",
                                                      "optimizer"};
  const bool first_fetch = at.micro_batch == 0 && at.phase == "data";
  return std::tuple(at.step, at.micro_batch,
                    first_fetch ? -1 : std::ranges::find(kOrder, at.phase) - kOrder.begin());
}

/// What gloo and NCCL raise on the ranks that are left.
bool blames_a_peer(const std::string& reason) {
  constexpr std::array<std::string_view, 6> kSigns = {
      "by peer",           "DistBackendError",      "DistNetworkError",
      "Timed out waiting", "remote process exited", "collective operation timeout"};
  return std::ranges::any_of(
      kSigns, [&reason](std::string_view sign) { return reason.find(sign) != std::string::npos; });
}

/// One rank's death takes the others down. A lower number is more likely to be the cause.
int blame_order(const RankState& rank) {
  if (rank.status == Status::failed) return blames_a_peer(rank.reason) ? 2 : 0;
  if (rank.status == Status::killed) return 1;
  return rank.status == Status::terminated ? 3 : 4;
}

double last_seen_s(std::span<const RankState> ranks) {
  return std::ranges::max_element(ranks, {}, &RankState::last_seen_wall_s)->last_seen_wall_s;
}

const RankState& first_to_die(std::span<const RankState> ranks) {
  const double end_s = last_seen_s(ranks);
  return *std::ranges::min_element(ranks, {}, [end_s](const RankState& rank) {
    const bool is_dated = rank.status == Status::failed || rank.last_seen_wall_s < end_s - kSilentS;
    return std::tuple(blame_order(rank), is_dated ? rank.last_seen_wall_s : end_s,
                      progress_of(rank));
  });
}

double patience_s(const Hang& hang, std::span<const JobStep> steps) {
  if (steps.empty()) return kPatienceOutsideS;
  std::vector<double> seconds;
  for (const JobStep& step : steps) seconds.push_back(step.seconds());
  const auto phase = static_cast<store::PhaseId>(
      std::ranges::find(store::kPhaseNames, hang.at.phase) - store::kPhaseNames.begin());
  // `other` holds whatever the user did not mark, such as a last save.
  const bool waited_for = hang.others_at && hang.others_at->phase != "other";
  const bool may_be_long = phase >= id_of(Phase::other) &&
                           !(waited_for && (phase == id_of(Phase::other) || hang.is_silent));
  const double longest_s = std::ranges::max(seconds);
  return std::max({may_be_long ? kPatienceOutsideS : kPatienceInStepS, 3 * longest_s,
                   20 * median(std::move(seconds))});
}

/// The rank that the job hangs on, if no rank has moved for long.
const RankState* find_hang(AttemptSummary& attempt, std::span<const RankState> ranks,
                           std::span<const JobStep> steps) {
  const double end_s = last_seen_s(ranks);
  const double still_s =
      end_s - std::ranges::max_element(ranks, {}, &RankState::since_wall_s)->since_wall_s;
  const auto order = [&](const RankState& rank) {
    const bool silent = rank.last_seen_wall_s < end_s - std::max(kSilentS, 0.9 * still_s);
    return std::tuple(!silent, progress_of(rank));
  };
  const RankState& stopped = *std::ranges::min_element(ranks, {}, order);
  Hang hang{stopped.at, stopped.status, still_s, !std::get<0>(order(stopped))};
  for (const RankState& rank : ranks) {
    if (order(rank) == order(stopped)) {
      ++hang.ranks_stopped;
    } else if (hang.ranks_waiting++ == 0 || rank.at.phase == "backward") {
      hang.others_at = rank.at;
    }
  }
  if (still_s < patience_s(hang, steps)) return nullptr;
  attempt.hang = std::move(hang);
  return &stopped;
}

}  // namespace

RankState state_of(const store::ProcessLog& log, std::int64_t now_wall_ns) {
  RankState state;
  state.status = status_of(log, now_wall_ns);
  state.reason = log.end ? log.end->reason : "";
  state.has_position = log.position.has_value();
  const store::Position at = log.position.value_or(store::Position{});
  state.at = {log.process.rank, at.step,        log.phase_name(at.phase),
              at.micro_batch,   at.batch_shape, last_known_memory(log)};
  if (!log.samples.empty()) state.at.last_sample = log.samples.back();
  state.since_wall_s = to_seconds(log.process.wall_ns) + to_seconds(at.since_ns);
  state.last_seen_wall_s = to_seconds(log.process.wall_ns) + to_seconds(log.last_seen_ns);
  if (const double now_s = to_seconds(now_wall_ns); state.status == Status::running &&
                                                    now_s > state.last_seen_wall_s + kFrozenS &&
                                                    log.process.world_size == 1) {
    state.last_seen_wall_s = now_s;
  }
  state.last_step = log.process.resumed_from_step;
  add_recent_steps(state, log);
  if (state.status == Status::finished) {  // A clean close records no position.
    state.at = {log.process.rank, state.last_step, "shutdown", 0, {}, state.at.memory};
    state.since_wall_s = state.last_seen_wall_s;
  }
  const auto& losses = log.losses.all();
  const auto loss = std::ranges::find(losses, false, &store::LossHistory::is_gradient_norm);
  if (loss != losses.end() && loss->points > 0) state.loss = loss->last_value;
  return state;
}

void explain_ending(AttemptSummary& attempt, std::span<const RankState> ranks,
                    std::span<const JobStep> steps) {
  attempt.status = std::ranges::max_element(ranks, {}, &RankState::status)->status;
  if (attempt.status == Status::finished) return;
  const RankState* cause = find_hang(attempt, ranks, steps);
  if (attempt.status == Status::running) return;
  const RankState& first = first_to_die(ranks);
  // An exception of a rank's own says more than the silence around it.
  if (blame_order(first) == 0 && cause != nullptr && (ranks.size() == 1 || cause == &first)) {
    attempt.hang.reset();
  }
  if (cause == nullptr || cause->status == Status::finished) cause = &first;
  attempt.reason = cause->reason;
  attempt.cause_status = cause->status;
  if (cause->has_position) attempt.ended_in = cause->at;
}

}  // namespace stepscope::analyze
