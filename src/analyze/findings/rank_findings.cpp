// A slow rank shows on the others as time in collectives. So where that time is known, each rank is
// judged by its own work, and communication by the rank that waited least.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "analyze/advice/remedies.hpp"
#include "analyze/findings/findings.hpp"
#include "analyze/findings/pace.hpp"

namespace stepscope::analyze {
namespace {

using store::id_of;

constexpr double kStragglersShare = 0.15;
constexpr double kCommunicationsShare = 0.25;

/// The summary's sums, as means.
std::optional<Waiting> waiting_of(const Summary& summary) {
  Waiting sum = summary.waiting;
  if (sum.steps < kFewestSteadySteps) return std::nullopt;
  const auto count = static_cast<double>(sum.steps);
  for (double* seconds : {&sum.step_s, &sum.moving_s, &sum.waiting_s}) *seconds /= count;
  for (auto& [rank, seconds] : sum.waiting_s_for_rank) seconds /= count;
  return sum;
}

bool knows_waits(const Pace& pace) {
  return pace.rank->usual.derived.has(steps::Derived::exposed_ns);
}

/// Where the other ranks take longer than the slow one.
std::string waiting_phrase(const Summary& summary, const std::vector<Pace>& paces,
                           const RankSummary* slow, double excess_s) {
  const Pace& own = *std::ranges::find(paces, slow, &Pace::rank);
  std::vector<std::string_view> phases;
  for (std::size_t phase = 0; phase < own.phase_s.size(); ++phase) {
    const auto waits_here = [&](const Pace& pace) {
      const double less_work_s = own_work(own).phase_s[phase] - own_work(pace).phase_s[phase];
      const double hidden_s = knows_waits(pace) ? less_work_s : 0;
      return pace.phase_s[phase] - own.phase_s[phase] + hidden_s > excess_s / 3;
    };
    if (std::ranges::any_of(paces, waits_here)) phases.push_back(phases_of(summary)[phase]);
  }
  return phases.empty()
             ? ""
             : fmt::format(" They are waiting for it in {}.", fmt::join(phases, " and "));
}

Advice advice_for_slow(std::size_t phase) {
  if (phase == id_of(Phase::data)) {
    return {"Check that host's storage and free cores, and whether its shard is slower to read."};
  }
  if (phase >= id_of(Phase::other)) {
    return {"Look for work that only this rank does in every step, such as logging."};
  }
  return {
      "If its batches are longer, group examples by length. If not, check that device's "
      "clocks and what else runs on it."};
}

std::optional<Finding> slow_in(std::size_t id, const Summary& summary,
                               const std::vector<Pace>& paces) {
  std::vector<Pace> rest;
  std::ranges::transform(paces, std::back_inserter(rest), own_work);
  const auto slowest =
      std::ranges::max_element(rest, {}, [id](const Pace& pace) { return pace.phase_s[id]; });
  const Pace slow = std::move(*slowest);
  rest.erase(slowest);
  const Pace others = typical_pace(rest);
  double excess_s = slow.phase_s[id] - others.phase_s[id];
  if (id == id_of(Phase::backward) || knows_waits(slow)) {
    excess_s = std::min(excess_s, slow.step_s() - others.step_s());
  }
  const double step_s = std::ranges::find(paces, slow.rank, &Pace::rank)->step_s();
  if (excess_s < std::max({kLeastPerStepS, kStragglersShare * step_s, others.phase_s[id] / 3})) {
    return std::nullopt;
  }
  const std::string evidence = fmt::format(
      "Rank {} on {} spends {} a step in {}, and the other ranks {}.{}{}", slow.rank->rank,
      slow.rank->host, format_seconds(slow.phase_s[id]), phases_of(summary)[id],
      format_seconds(others.phase_s[id]), code_phrase(*slow.rank, phases_of(summary)[id]),
      waiting_phrase(summary, paces, slow.rank, excess_s));
  Finding finding = costing_time(
      summary, "straggler", evidence, excess_s * static_cast<double>(summary.steps.count),
      advice_for_slow(id), summary.devices.time ? "" : phases_of(summary)[id]);
  finding.rank = slow.rank->rank;
  return finding;
}

/// No rank is slow in one phase on average, but in each step the rest wait for some rank.
std::optional<Finding> uneven_steps(const Summary& summary) {
  const std::optional<Waiting> waiting = waiting_of(summary);
  if (!waiting ||
      waiting->waiting_s < std::max(kLeastPerStepS, kStragglersShare * waiting->step_s)) {
    return std::nullopt;
  }
  const auto [rank, for_rank_s] = *std::ranges::max_element(
      waiting->waiting_s_for_rank, {}, [](const auto& entry) { return entry.second; });
  const bool is_one_rank = for_rank_s >= 0.8 * waiting->waiting_s;
  Finding finding = costing_time(
      summary, "straggler",
      fmt::format("In a step of {}, ranks wait {} for the slowest, which is {}.",
                  format_seconds(waiting->step_s), format_seconds(waiting->waiting_s),
                  is_one_rank ? fmt::format("mostly rank {}", rank) : "not always the same one"),
      waiting->waiting_s * static_cast<double>(summary.steps.count),
      is_one_rank ? advice_for_slow(id_of(Phase::forward))
                  : Advice{"Give the ranks batches of like size, by grouping examples by length or "
                           "packing them. Accumulating gradients evens them out too.",
                           {},
                           batches_of_like_length(summary)});
  if (is_one_rank) finding.rank = rank;
  return finding;
}

}  // namespace

std::optional<Finding> straggler(const Summary& summary) {
  // A host that runs ahead of its device shows neither a slow device nor the waiting for one.
  std::vector<Pace> paces = device_paces_of(summary);
  if (paces.empty()) paces = paces_of(summary);
  if (paces.size() < 2) return std::nullopt;
  std::optional<Finding> uneven = uneven_steps(summary);
  // Unseen waiting looks like time in forward or backward, so those are suspected last.
  std::vector<std::size_t> phases = {id_of(Phase::data), id_of(Phase::optimizer)};
  for (std::size_t phase = id_of(Phase::other); phase < paces.front().phase_s.size(); ++phase) {
    phases.push_back(phase);
  }
  phases.insert(phases.end(), {id_of(Phase::forward), id_of(Phase::backward)});
  for (const std::size_t phase : phases) {
    std::optional<Finding> named = slow_in(phase, summary, paces);
    // A rank that is slow a little more often than the rest explains little of the waiting.
    if (named && (!uneven || 1.5 * named->weight >= uneven->weight)) return named;
  }
  return uneven;
}

std::optional<Finding> communication_bound(const Summary& summary) {
  // With a rank unseen, waiting for it cannot be told from moving data.
  const auto waiting = summary.missing_ranks.empty() ? waiting_of(summary) : std::nullopt;
  if (!waiting || summary.collectives.empty() ||
      waiting->moving_s < std::max(kLeastPerStepS, kCommunicationsShare * waiting->step_s)) {
    return std::nullopt;
  }
  const auto steps = static_cast<double>(summary.steps.count);
  const CollectiveUse& most = summary.collectives.front();
  Advice advice{
      "Use larger batches, or accumulate gradients under model.no_sync(). DDP's "
      "bf16_compress_hook halves float32 traffic.",
      {{kLightning, "Raise the batch size or accumulate_grad_batches."}},
      more_accumulation(summary, waiting->step_s, waiting->moving_s)};
  if (summary.traits.or_zero(store::Trait::ranks_per_batch) > 1) {
    advice = {
        "Tensor parallelism communicates in every layer: keep it inside a node, and use as "
        "few ranks for it as memory allows."};
  } else if (summary.traits.or_zero(store::Trait::is_sharded) != 0) {
    advice = {
        "Use larger micro-batches. If memory allows, set reshard_after_forward to false, or "
        "shard inside each node and replicate across nodes."};
  }
  return costing_time(
      summary, "communication_bound",
      fmt::format(
          "In a step of {}, collectives hold up even the slowest rank for {}. The largest is "
          "{}, with {} a step.",
          format_seconds(waiting->step_s), format_seconds(waiting->moving_s), most.op,
          format_bytes(whole_number(most.bytes / steps))),
      waiting->moving_s * steps, advice);
}

}  // namespace stepscope::analyze
