#include "steps/job_reader.hpp"

#include <algorithm>

namespace stepscope::record {
namespace {

/// How long the others wait for a rank's log to show a step.
constexpr std::int64_t kPatienceNs = 5'000'000'000;
/// For all ranks together.
constexpr std::size_t kMostHeldSteps = 16'384;

}  // namespace

void JobReader::Rank::add(const store::RawRecord& raw) {
  if (raw.is<store::Step>()) {
    const auto step = raw.as<store::Step>();
    if (step && step->outcome != store::StepOutcome::unfinished) steps.push_back(*step);
  } else if (raw.is<store::Amendment>()) {
    const auto late = raw.as<store::Amendment>().value_or(store::Amendment{});
    const auto step =
        std::ranges::find(steps.rbegin(), steps.rend(), late.number, &store::Step::number);
    if (step != steps.rend()) step->figures.add(late.figures);
  } else if (raw.is<store::Memory>()) {
    const auto memory = raw.as<store::Memory>().value_or(store::Memory{});
    peak_bytes = std::max(peak_bytes, store::total(memory.at_peak));
  } else if (raw.is<store::Traits>()) {
    const auto traits = raw.as<store::Traits>().value_or(store::Traits{});
    ranks_per_batch = traits.figures.get(store::Trait::ranks_per_batch).value_or(ranks_per_batch);
  }
}

void JobReader::Rank::read_on(std::int64_t after_step, std::size_t most_held) {
  try {
    while (steps.size() < most_held) {
      const std::optional<store::RawRecord> raw = reader.next();
      if (!raw) break;
      add(*raw);
      if (!steps.empty() && steps.front().number <= after_step) steps.pop_front();
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it falls behind, and is left out.
  }
  // A thousand open logs would use up the training process's descriptors.
  reader.rest();
}

// A step's tail, and its counts from a device, are written by the end of the next one.
std::int64_t JobReader::Rank::settled(bool is_last, std::int64_t none) const {
  const std::size_t unsettled = is_last ? 0 : 1;
  return steps.size() > unsettled ? steps[steps.size() - unsettled - 1].number : none;
}

void JobReader::find_ranks() {
  if (std::cmp_greater_equal(ranks_.size(), world_size_)) return;
  for (const store::LogFile& log : store::list_logs(own_.path.parent_path())) {
    if (log.attempt != own_.attempt || log.rank >= world_size_ || ranks_.contains(log.rank))
      continue;
    try {
      ranks_.emplace(log.rank, Rank{store::RecordReader::following(log.path)})
          .first->second.reader.rest();
    } catch (const Error&) {
      continue;  // It is being created, or cannot be read from here.
    }
  }
}

std::optional<store::JobWindow> JobReader::read(std::int64_t now_ns, bool is_last) {
  find_ranks();
  const std::size_t most_held = std::max<std::size_t>(kMostHeldSteps / (ranks_.size() + 1), 16);
  has_backlog_ = false;
  std::int64_t slowest = INT64_MAX;
  std::int64_t slowest_moving = INT64_MAX;
  for (auto& [number, rank] : ranks_) {
    if (is_last) rank.reader.stop_following();
    rank.read_on(last_step_, most_held);
    has_backlog_ |= rank.steps.size() >= most_held;
    const std::int64_t settled = rank.settled(is_last, last_step_);
    if (!rank.is_left_out) slowest = std::min(slowest, settled);
    if (settled > last_step_) slowest_moving = std::min(slowest_moving, settled);
  }
  if (slowest_moving == INT64_MAX) return std::nullopt;
  if (slowest == last_step_ && !is_last) {
    if (!waiting_since_ns_) waiting_since_ns_ = now_ns;
    if (now_ns - *waiting_since_ns_ < kPatienceNs) return std::nullopt;
  }
  waiting_since_ns_.reset();

  store::JobWindow window{.last_step = slowest_moving, .time_ns = now_ns};
  for (auto& [number, rank] : ranks_) {
    rank.is_left_out = rank.settled(is_last, last_step_) < window.last_step;
    window.peak_bytes = std::max(window.peak_bytes, rank.peak_bytes);
    if (rank.is_left_out) continue;
    ++window.ranks;
    window.ranks_per_batch = std::max(window.ranks_per_batch, rank.ranks_per_batch);
    for (; !rank.steps.empty() && rank.steps.front().number <= window.last_step;
         rank.steps.pop_front()) {
      window.figures.add(rank.steps.front().figures);
    }
  }
  last_step_ = window.last_step;
  return window;
}

}  // namespace stepscope::record
