#include <fmt/format.h>

#include <algorithm>

#include "analyze/advice/trainer.hpp"
#include "analyze/findings/findings.hpp"

namespace stepscope::analyze {
namespace {

/// A CUDA graph keeps its tensors in a pool that the allocator reports as reserved and free.
bool replays_graphs(const Summary& summary) {
  const Json mode = Trainer(summary).value("torch_compile_mode");
  return mode == "reduce-overhead" || mode == "max-autotune";
}

/// The cache is given back before any request fails, so it matters only on a device that is near
/// full.
std::optional<Finding> fragmentation_of(const Summary& summary, const RankSummary& rank,
                                        const DeviceUse& use) {
  constexpr std::int64_t kLeastBytes = std::int64_t{1} << 30;
  const Memory& memory = rank.memory;
  if (!memory.peak || !memory.limit_bytes || !use.reserved_bytes) return std::nullopt;
  Finding finding{.kind = "fragmentation", .rank = rank_to_name(summary, rank.rank)};
  const auto failure = std::ranges::find_if(
      use.failed_allocations, [](const auto& entry) { return entry.second.is_by_fragmentation(); });
  const auto reserved = static_cast<double>(*use.reserved_bytes);
  const auto limit = static_cast<double>(*memory.limit_bytes);
  if (failure != use.failed_allocations.end()) {
    finding.cost_bytes = failure->second.cached;
    finding.message = fmt::format(
        "The allocator could not find {} in one piece, though {} of what it had reserved was free.",
        format_bytes(failure->second.bytes), format_bytes(failure->second.cached));
  } else {
    const std::int64_t spare = *use.reserved_bytes - std::max<std::int64_t>(memory.peak->bytes, 0);
    if (spare < std::max(kLeastBytes, *use.reserved_bytes / 4) || reserved < 0.9 * limit ||
        replays_graphs(summary)) {
      return std::nullopt;
    }
    finding.cost_bytes = spare;
    finding.message = fmt::format(
        "The allocator reserved {} of the device's {}, but tensors never took more than {}. The "
        "other {} lay in pieces that it could not reuse.",
        format_bytes(*use.reserved_bytes), format_bytes(*memory.limit_bytes),
        format_bytes(memory.peak->bytes), format_bytes(spare));
  }
  finding.weight = std::min(static_cast<double>(finding.cost_bytes.value_or(0)) / limit, 1.0);
  finding.next_step = advice_for(summary, against_fragmentation(summary));
  return finding;
}

struct Cause {
  std::string_view words;
  std::string_view advice;
};

constexpr std::array kCauses = {
    Cause{"heat", "Check the machine's cooling and airflow, or move the job to another device."},
    Cause{"a hardware slowdown or power brake",
          "Check the power supply and its cables; `nvidia-smi -q -d PERFORMANCE` shows the cause. "
          "Or move the job to another device."},
    Cause{"a lowered power limit",
          "Ask for the default power limit, which `nvidia-smi -q -d POWER` shows and "
          "`nvidia-smi --power-limit` sets."}};
static_assert(kCauses.size() == static_cast<std::size_t>(Throttle::count));

std::optional<Finding> throttling_of(const Summary& summary, const RankSummary& rank,
                                     const DeviceUse& use) {
  constexpr double kLeastThrottledS = 5;
  if (!use.throttling) return std::nullopt;
  const Throttling& slowed = *use.throttling;
  if (slowed.total_s() < std::max(kLeastThrottledS, 0.1 * slowed.sampled_s)) return std::nullopt;
  const Cause& cause = kCauses[static_cast<std::size_t>(
      std::ranges::max_element(slowed.by_cause_s) - slowed.by_cause_s.begin())];
  const std::string evidence = fmt::format(
      "{} was slowed by {} for {}, {} of the time{}.",
      summary.world_size > 1 ? fmt::format("The device of rank {}", rank.rank) : "The device",
      cause.words, format_seconds(slowed.total_s()),
      format_percent(slowed.total_s(), slowed.sampled_s),
      use.temperature_c ? fmt::format(", at up to {} °C", *use.temperature_c) : "");
  Finding finding{.kind = "throttling",
                  .message = evidence,
                  .next_step = advice_for(summary, {std::string(cause.advice)})};
  if (slowed.lost_s) {
    if (*slowed.lost_s < 0.02 * slowed.sampled_s) return std::nullopt;
    finding =
        costing_time(summary, "throttling", evidence, *slowed.lost_s, {std::string(cause.advice)});
  }
  finding.rank = rank_to_name(summary, rank.rank);
  return finding;
}

template <class Find>
std::optional<Finding> worst_rank(const Summary& summary, Find find) {
  std::optional<Finding> worst;
  for (const RankSummary& rank : summary.ranks) {
    const DeviceUse* use = summary.devices.of_rank(rank.rank);
    std::optional<Finding> found = use != nullptr ? find(summary, rank, *use) : std::nullopt;
    if (found && (!worst || found->weight > worst->weight)) worst = std::move(found);
  }
  return worst;
}

}  // namespace

Advice against_fragmentation(const Summary& summary) {
  const std::string text = summary.traits.or_zero(store::Trait::expandable_segments) != 0
                               ? "Use batches of fewer different shapes"
                               : "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True before the "
                                 "job starts. Batches of "
                                 "fewer different shapes also help";
  return {text + '.', {{kTransformers, text + ", as with the collator's pad_to_multiple_of."}}};
}

std::optional<Finding> fragmentation(const Summary& summary) {
  return worst_rank(summary, fragmentation_of);
}

std::optional<Finding> throttling(const Summary& summary) {
  return worst_rank(summary, throttling_of);
}

}  // namespace stepscope::analyze
