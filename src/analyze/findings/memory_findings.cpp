#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "analyze/advice/remedies.hpp"
#include "analyze/findings/findings.hpp"

namespace stepscope::analyze {
namespace {

constexpr double kMebibyte = 1 << 20;

std::int64_t whole(double value) { return std::llround(std::clamp(value, 0.0, 1e18)); }

/// How full the device was at the peak.
double pressure(const Memory& memory) {
  if (!memory.peak || !memory.limit_bytes || *memory.limit_bytes <= 0) return 0;
  return static_cast<double>(memory.peak->bytes) / static_cast<double>(*memory.limit_bytes);
}

/// Saving memory costs time, so on a device with room it is no advice to give.
bool has_plenty(const Summary& summary) {
  return device_fullness(summary).value_or(1) < kPlentyOfRoom && !out_of_memory(summary);
}

/// Memory costs little while there is room, so its share counts for less than one of time.
Finding costing_memory(const Summary& summary, const Peak& peak, std::string kind,
                       const std::string& subject, double bytes, const Advice& advice) {
  const auto peak_bytes = static_cast<double>(peak.bytes);
  return advised(
      summary, advice,
      {.kind = std::move(kind),
       .message = fmt::format("{} take {}, {} of the {} peak.", subject, format_bytes(whole(bytes)),
                              format_percent(bytes, peak_bytes), format_bytes(peak.bytes)),
       .rank = rank_to_name(summary, peak.rank),
       .cost_bytes = whole(bytes),
       .weight = bytes / peak_bytes * std::clamp(pressure(summary.memory), 0.25, 1.0)});
}

/// Whether an allocation holds one number for each word of the vocabulary and position of a batch.
bool is_logits(const Allocation& allocation, std::int64_t vocabulary, const Peak& peak,
               bool is_rounded) {
  if (allocation.category != Category::activations &&
      allocation.category != Category::temporaries) {
    return false;
  }
  if (vocabulary <= 0 || (!is_rounded && allocation.bytes % vocabulary != 0)) return false;
  if (!allocation.shape.empty() && allocation.shape.back() != vocabulary) return false;
  if (peak.step_slots <= 0) return !allocation.shape.empty();
  // Two or four bytes a number. Micro-batches differ in length, and some models drop a position.
  const std::int64_t row_bytes = allocation.bytes / vocabulary;
  const auto bytes = static_cast<double>(row_bytes);
  // A device rounds sizes up, so there the size alone must tell logits from a wide hidden layer.
  const double least = (is_rounded && allocation.shape.empty() ? 1.9 : 1) * peak.step_slots;
  return bytes >= least / peak.micro_batches && bytes <= (is_rounded ? 4.2 : 4) * peak.step_slots;
}

std::vector<Allocation> logits_at(const Peak& peak, const Summary& summary) {
  // A smaller vocabulary is as wide as a hidden layer, whose tensors would pass for logits.
  constexpr std::int64_t kSmallestVocabulary = 2000;
  const std::int64_t vocabulary = summary.traits.or_zero(store::Trait::vocabulary_size);
  const bool is_rounded = summary.devices.of_rank(peak.rank) != nullptr;
  std::vector<Allocation> allocations;
  for (const Allocation& allocation : peak.largest) {
    if (vocabulary >= kSmallestVocabulary && is_logits(allocation, vocabulary, peak, is_rounded)) {
      allocations.push_back(allocation);
    }
  }
  return allocations;
}

Advice advice_on_growth(const MemoryGrowth& growth) {
  if (growth.is_of_workers) {
    return {
        "Look in the dataset and the collator for a cache that keeps growing. A dataset that is a "
        "long Python list also grows, as each worker copies the pages that it reads: keep it in an "
        "array or an Arrow table."};
  }
  if (!growth.is_of_tensors) {
    return {
        "No tensor on the training device accounts for it. Look for Python objects or host copies "
        "that are kept from step to step, such as a cache in the dataset."};
  }
  if (growth.category == Category::other) {
    return {"Look for a cache or a list that keeps batches or evaluation outputs."};
  }
  return {
      "Look for tensors that are kept from step to step, as in `history.append(outputs)` or "
      "`total += loss`. Keep loss.item() instead.",
      {{kTransformers,
        "Look in your callbacks and compute_loss for tensors that are kept from step to step. Keep "
        "loss.item(), not the loss or the outputs."}}};
}

}  // namespace

std::optional<double> device_fullness(const Summary& summary) {
  const Memory& memory = summary.memory;
  const DeviceUse* use = memory.peak ? summary.devices.of_rank(memory.peak->rank) : nullptr;
  if (use == nullptr || memory.limit_bytes.value_or(0) <= 0) return std::nullopt;
  return pressure(memory) + use->holders.value_or(MemoryHolders{}).foreign_bytes() /
                                static_cast<double>(memory.limit_bytes.value_or(1));
}

std::optional<Finding> memory_growth(const Summary& summary) {
  const RankSummary* worst = nullptr;
  MemoryGrowth growth;
  for (const RankSummary& rank : summary.ranks) {
    if (!rank.growth || rank.growth->bytes_per_step <= growth.bytes_per_step) continue;
    worst = &rank;
    growth = *rank.growth;
  }
  if (worst == nullptr) return std::nullopt;
  const double steps =
      static_cast<double>(growth.last_step) - static_cast<double>(growth.first_step);
  const double bytes = growth.bytes_per_step * steps;
  const std::int64_t peak_bytes = growth.is_of_tensors && worst->memory.peak
                                      ? worst->memory.peak->bytes
                                      : worst->memory.process_bytes.value_or(0);
  std::string subject = growth.is_of_tensors ? "Tensor memory" : "The process's resident memory";
  if (growth.is_of_workers) subject = "The memory of the data loader's workers";
  if (growth.category) subject = fmt::format("Memory under {}", store::name_of(*growth.category));
  Finding finding{
      .kind = "memory_growth",
      .message = fmt::format("{} grows by {} a step: {} from step {} to step {}.", subject,
                             format_bytes(whole(growth.bytes_per_step)), format_bytes(whole(bytes)),
                             growth.first_step, growth.last_step),
      .next_step = advice_for(summary, advice_on_growth(growth)),
      .rank = rank_to_name(summary, worst->rank),
      .cost_bytes = whole(bytes),
      .weight = std::min(bytes / std::max(static_cast<double>(peak_bytes), 1.0), 1.0)};
  if (growth.room_bytes) {
    const double steps_left = *growth.room_bytes / growth.bytes_per_step;
    finding.message += fmt::format(" At that rate it reaches the limit in {} more steps.",
                                   format_count(whole(steps_left)));
    if (steps_left < steps) finding.weight = 1;
  }
  return finding;
}

std::optional<Finding> logits_dominate(const Summary& summary) {
  if (!summary.memory.peak || has_plenty(summary)) return std::nullopt;
  const Peak& peak = *summary.memory.peak;
  const std::vector<Allocation> allocations = logits_at(peak, summary);
  double bytes = 0;
  for (const Allocation& allocation : allocations) bytes += static_cast<double>(allocation.bytes);
  if (bytes < std::max(64 * kMebibyte, 0.4 * static_cast<double>(peak.bytes))) return std::nullopt;
  const std::optional<Remedy> liger = liger_kernels(summary);
  return costing_memory(
      summary, peak, "logits_dominate",
      fmt::format("The logits and their copies ({} over a vocabulary of {})",
                  counted(std::ssize(allocations), "tensor"),
                  format_count(summary.traits.or_zero(store::Trait::vocabulary_size))),
      bytes,
      {"Compute the output layer and the loss in chunks of positions, or with a fused linear "
       "cross-entropy. Or use smaller micro-batches and accumulate gradients.",
       {{kTorchtune,
         "Use a loss from torchtune.modules.loss that works in chunks, with more "
         "num_output_chunks."}},
       liger ? liger : smaller_micro_batches(summary)});
}

std::optional<Finding> activations_dominate(const Summary& summary) {
  if (!summary.memory.peak || has_plenty(summary) || slow_attention(summary) ||
      inactive_checkpointing(summary))
    return std::nullopt;
  const Peak& peak = *summary.memory.peak;
  if (!peak.by_category) return std::nullopt;
  auto bytes = static_cast<double>((*peak.by_category)[store::index_of(Category::activations)]);
  for (const Allocation& allocation : logits_at(peak, summary)) {
    if (allocation.category == Category::activations)
      bytes -= static_cast<double>(allocation.bytes);
  }
  // What a leak keeps is memory_growth's case.
  for (const RankSummary& rank : summary.ranks) {
    const MemoryGrowth growth = rank.growth.value_or(MemoryGrowth{});
    if (rank.rank == peak.rank && growth.category == Category::activations) {
      bytes -= growth.bytes_per_step * static_cast<double>(summary.steps.count);
    }
  }
  const double share = pressure(summary.memory) >= 0.8 ? 0.4 : 0.7;
  if (bytes < std::max(256 * kMebibyte, share * static_cast<double>(peak.bytes))) {
    return std::nullopt;
  }
  const std::optional<Remedy> recompute = start_recomputing(summary, bytes);
  return costing_memory(
      summary, peak, "activations_dominate", "Activations", bytes,
      {summary.traits.or_zero(store::Trait::recomputes) != 0
           ? "Gradient checkpointing is on already. Use smaller micro-batches and accumulate "
             "gradients, or use shorter rows."
           : "Turn on the model's gradient checkpointing, or wrap each layer in "
             "torch.utils.checkpoint.checkpoint, which runs its forward a second time instead.",
       {},
       recompute ? recompute : smaller_micro_batches(summary)});
}

}  // namespace stepscope::analyze
