#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "analyze/advice/remedies.hpp"
#include "analyze/findings/findings.hpp"

namespace stepscope::analyze {
namespace {

using store::SampleField;

bool says_out_of_memory(const AttemptSummary& attempt) {
  const std::string& reason = attempt.reason;
  constexpr std::array<std::string_view, 6> kSigns = {"out of memory",   "MemoryError",
                                                      "allocate memory", "not enough memory",
                                                      "bad_alloc",       "_ALLOC_FAILED"};
  return attempt.oom_killed || std::ranges::any_of(kSigns, [&reason](std::string_view sign) {
           return reason.find(sign) != std::string::npos;
         });
}

/// SIGKILL leaves no word of who sent it. A host that was all but full points to the kernel.
bool was_killed_when_full(const AttemptSummary& attempt) {
  if (attempt.cause_status != Status::killed || !attempt.ended_in) return false;
  const auto& host = attempt.ended_in->last_sample.figures;
  const auto limit = static_cast<double>(host.or_zero(SampleField::memory_limit_bytes));
  return limit > 0 &&
         static_cast<double>(host.or_zero(SampleField::memory_used_bytes)) >= 0.9 * limit;
}

Advice advice_on_memory(const Summary& summary, const std::optional<Whereabouts>& at) {
  if (at && at->phase == "evaluation") {
    return {"Evaluate in smaller batches under torch.no_grad(), and keep no logits.",
            {{kTransformers, "Keep fewer logits, as with preprocess_logits_for_metrics."}},
            halved(summary, "per_device_eval_batch_size")};
  }
  if (at && at->phase == "data") {
    return {"Give the loader fewer workers, or have each hold less.",
            {},
            halved(summary, "dataloader_num_workers")};
  }
  if (at && at->phase == "optimizer") {
    return {
        "A smaller batch will not help here. Use LoRA, FSDP, or an optimizer with less state; "
        "`stepscope plan` predicts the peak of each."};
  }
  const std::string plan = " `stepscope plan` gives the largest batch that fits.";
  const bool recomputes = summary.traits.or_zero(store::Trait::recomputes) != 0;
  Advice advice{fmt::format("Use smaller micro-batches and accumulate gradients, or {}.{}",
                            recomputes ? "use shorter rows" : "checkpoint activations", plan),
                {},
                smaller_micro_batches(summary)};
  if (!advice.remedy) advice.remedy = start_recomputing(summary, std::nullopt);
  if (advice.remedy) {
    advice.remedy->why += plan;
    advice.remedy->expected = {};  // The peak that it needed was never reached.
  }
  return advice;
}

std::string memory_evidence(const Whereabouts& at) {
  std::string text = fmt::format(" in {}", place_of(at));
  if (!at.batch_shape.empty()) {
    text += fmt::format(", on a batch of {}", fmt::join(at.batch_shape, "×"));
  }
  text += '.';
  if (!at.memory) return text;
  text += " Tensors held " + format_bytes(at.memory->total) + " when last seen";
  if (const std::optional<store::BytesByCategory>& parts = at.memory->by_category) {
    const auto* const largest = std::ranges::max_element(*parts);
    text += fmt::format(", {} of it {}", format_bytes(*largest),
                        store::kCategoryNames[static_cast<std::size_t>(largest - parts->begin())]);
  }
  return text + '.';
}

/// What the device's allocator said, if its failure is what ended the attempt.
std::optional<FailedAllocation> failed_allocation_in(const Summary& summary,
                                                     const AttemptSummary& attempt) {
  const DeviceUse* use =
      attempt.ended_in ? summary.devices.of_rank(attempt.ended_in->rank) : nullptr;
  if (use == nullptr || attempt.reason.find("out of memory") == std::string::npos) {
    return std::nullopt;
  }
  const auto found = use->failed_allocations.find(attempt.number);
  return found != use->failed_allocations.end() ? std::optional(found->second) : std::nullopt;
}

std::string allocator_evidence(const FailedAllocation& failure, const DeviceUse& use) {
  std::string text = fmt::format(" It asked for {} more, with {} allocated and {} cached",
                                 format_bytes(failure.bytes), format_bytes(failure.allocated),
                                 format_bytes(failure.cached));
  if (use.identity.total_bytes > 0)
    text += " on a device of " + format_bytes(use.identity.total_bytes);
  const std::int64_t others = use.holders ? use.holders->other_processes.value_or(0) : 0;
  if (others > use.identity.total_bytes / 20)
    text += "; other processes held " + format_bytes(others);
  return text + '.';
}

std::string who_stopped(const Hang& hang, int world_size) {
  const std::string place = place_of(hang.at);
  if (world_size == 1) return "Training stopped in " + place;
  if (hang.ranks_waiting == 0) return "Every rank stopped in " + place;
  std::string who = fmt::format("Rank {}", hang.at.rank);
  if (hang.ranks_stopped > 1) who += fmt::format(" and {} more", hang.ranks_stopped - 1);
  if (hang.status == Status::finished) {
    return fmt::format("{} finished after step {}", who, hang.at.step);
  }
  return fmt::format("{} {} in {}", who, hang.is_silent ? "fell silent" : "stopped", place);
}

}  // namespace

std::optional<Finding> out_of_memory(const Summary& summary) {
  const AttemptSummary* last = nullptr;
  double lost_s = 0;
  for (const AttemptSummary& attempt : summary.attempts) {
    if (!says_out_of_memory(attempt) && !was_killed_when_full(attempt)) continue;
    last = &attempt;
    if (!attempt.last_step) lost_s += attempt.throughput.time.wall_s;
  }
  if (last == nullptr) return std::nullopt;
  const bool is_fatal = last == &summary.attempts.back();
  const std::optional<Whereabouts>& at = last->ended_in;
  std::string who =
      is_fatal ? "The run" : fmt::format("Attempt {}", last - summary.attempts.data() + 1);
  if (at && summary.world_size > 1) who += fmt::format(", on rank {},", at->rank);
  std::string evidence = at ? memory_evidence(*at) : ".";
  Advice advice = advice_on_memory(summary, at);
  if (const std::optional<FailedAllocation> failure = failed_allocation_in(summary, *last);
      failure && at) {
    evidence += allocator_evidence(*failure, summary.devices.ranks.at(at->rank));
    if (failure->is_by_fragmentation()) advice = against_fragmentation(summary);
  }
  const double wall_s = summary.throughput.time.wall_s;
  return advised(
      summary, advice,
      {.kind = "out_of_memory",
       .message =
           who +
           (says_out_of_memory(*last)
                ? " ran out of memory"
                : " was killed with its host's memory over 90% full, probably by the kernel,") +
           evidence + (is_fatal ? " That ended the run." : " That cost a restart."),
       .rank = at ? std::optional(at->rank) : std::nullopt,
       .weight = is_fatal ? kFatal : (wall_s > 0 ? lost_s / wall_s : 0)});
}

std::optional<Finding> hang(const Summary& summary) {
  const std::optional<Hang>& found = summary.attempts.back().hang;
  if (!found) return std::nullopt;
  std::string message = who_stopped(*found, summary.world_size);
  if (const std::optional<Whereabouts>& others = found->others_at) {
    message += fmt::format(", with {} waiting in {}", counted(found->ranks_waiting, "other rank"),
                           place_of(*others));
  }
  message +=
      fmt::format(". Nothing {} for {}.", summary.status == Status::running ? "has moved" : "moved",
                  format_seconds(found->still_s));
  Advice advice{"While it hangs, `py-spy dump --pid PID` on that process shows the line."};
  for (const RankSummary& rank : summary.ranks) {
    const CodeSite* site = rank.rank == found->at.rank ? running_line(rank.state) : nullptr;
    if (site == nullptr || found->status == Status::finished) continue;
    message += fmt::format(" It was last in {}.", site->phrase());
    advice = {"See what that line waits for. `stepscope show` has each rank's last stack."};
  }
  if (found->status == Status::finished) {
    advice = {
        "Give every rank the same number of batches, or train under DDP's join().",
        {{kTransformers, "Give every rank the same number of batches, as by setting max_steps."}}};
  } else if (found->is_silent) {
    advice = {"That process died or was frozen. Read its own output, and its host's kernel log."};
  } else if (found->ranks_waiting == 0 && summary.world_size > 1) {
    advice = {"Run with TORCH_DISTRIBUTED_DEBUG=DETAIL to see if the ranks' collectives differ."};
  }
  const bool is_named = found->ranks_waiting > 0 || summary.world_size == 1;
  return Finding{.kind = "hang",
                 .message = message,
                 .next_step = advice_for(summary, advice),
                 .rank = is_named ? std::optional(found->at.rank) : std::nullopt,
                 .cost_s = found->still_s,
                 .weight = kFatal};
}

std::optional<Finding> loss_not_finite(const Summary& summary) {
  if (!summary.bad_loss) return std::nullopt;
  const auto& [rank, history] = *summary.bad_loss;
  const bool lasts = history.bad_streak > 0;
  std::string message = fmt::format("'{}' was not finite at {} of its {}, first at step {}.",
                                    history.name, format_count(history.bad_points),
                                    counted(history.points, "point"), history.first_bad_step);
  double cost_s = 0;
  for (const Stretch& stretch : summary.history) {
    const Stretch spoiled{std::max(stretch.first_step, history.streak_step), stretch.last_step};
    cost_s += stretch.seconds * std::max(spoiled.length(), 0.0) / stretch.length();
  }
  message += lasts ? fmt::format(" It did not recover, so the {} from step {} on taught nothing.",
                                 format_seconds(cost_s), history.streak_step)
                   : " It recovered.";
  return Finding{
      .kind = "loss_not_finite",
      .message = message,
      .next_step = fmt::format(
          "Go back to a checkpoint before that step. Lower the learning rate, {}and look for a "
          "batch with no labels.",
          summary.devices.processor.precision == "float16" ? "use bfloat16 and not float16, " : ""),
      .rank = rank_to_name(summary, rank),
      .cost_s = lasts ? std::optional(cost_s) : std::nullopt,
      .weight =
          lasts ? kFatal
                : static_cast<double>(history.bad_points) / static_cast<double>(history.points)};
}

}  // namespace stepscope::analyze
