// Findings about a device that is busy with more work than the job needs.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "analyze/advice/remedies.hpp"
#include "analyze/findings/findings.hpp"
#include "analyze/findings/transformer_shape.hpp"
#include "steps/peak_rates.hpp"

namespace stepscope::analyze {
namespace {

using store::KernelClass;

bool is_judged(const Summary& summary) {
  return !summary.devices.ranks.empty() && summary.steady.steps >= kFewestSteadySteps;
}

/// The time of all steps, had each been steady.
double steps_s(const Summary& summary) {
  return summary.steady.step_s() * static_cast<double>(summary.steps.count);
}

/// The share of a step that the kernels of a class take, if there is a profile.
std::optional<double> profiled_share(const Summary& summary, KernelClass kind) {
  const std::optional<KernelMix> kernels = kernel_mix_of(summary);
  if (!kernels || !summary.devices.busy) return std::nullopt;
  return kernels->share_of(kind) * *summary.devices.busy;
}

/// Whether a tensor has a number for each pair of positions and each of several heads.
bool is_scores(const Allocation& allocation, const Peak& peak) {
  constexpr std::int64_t kShortestSequence = 300;  // No head is as wide.
  const std::vector<std::int64_t>& shape = allocation.shape;
  if (shape.size() < 3 || shape.back() < kShortestSequence || shape.back() != shape.end()[-2] ||
      (allocation.category != Category::activations &&
       allocation.category != Category::temporaries)) {
    return false;
  }
  if (shape.size() > 3) return shape.end()[-3] > 1;  // A mask has one head.
  // Heads may be folded into the batch. A hidden state as wide as the sequence is long has none.
  return peak.step_slots > 0 &&
         static_cast<double>(shape[0]) * static_cast<double>(shape[1]) >= 2 * peak.step_slots;
}

/// What the attention modules themselves held at the scanned peak, without their projections.
double held_by_attention(const Summary& summary, std::string_view scores_module) {
  const std::string pattern = merge_repeats({{.name = std::string(scores_module)}}).front().name;
  double most = 0;
  for (const Scan& scan : summary.scans) {
    double bytes = 0;
    for (const ModuleUse& use : merge_repeats(scan.modules)) {
      const bool is_attention = pattern.empty()
                                    ? use.name.ends_with("attn") || use.name.ends_with("attention")
                                    : use.name == pattern;
      if (!is_attention) continue;
      bytes += static_cast<double>(use.at_peak[store::index_of(Category::activations)]);
    }
    most = std::max(most, bytes);
  }
  return most;
}

/// How a run shows that it writes out its attention scores, and the memory that they take.
struct Scores {
  std::string evidence;
  double bytes = 0;
};

std::optional<Scores> scores_of(const Summary& summary, const Peak& peak) {
  const Allocation* example = nullptr;
  double listed = 0;
  for (const Allocation& allocation : peak.largest) {
    if (!is_scores(allocation, peak)) continue;
    if (example == nullptr) example = &allocation;
    listed += static_cast<double>(allocation.bytes);
  }
  const double held = held_by_attention(summary, example != nullptr ? example->module : "");
  const double bytes = std::max(listed, held);
  if (example != nullptr && bytes >= 0.1 * static_cast<double>(peak.bytes)) {
    return Scores{fmt::format("Attention writes out its scores, in tensors of {}.",
                              fmt::join(example->shape, "×")),
                  bytes};
  }
  // Logits and weights may crowd the scores out of the largest tensors.
  const std::optional<TransformerShape> shape = transformer_shape_of(summary);
  if (!shape || shape->score_bytes() < 0.5 * shape->activation_bytes()) return std::nullopt;
  // A fused kernel keeps about four hidden states, and eager attention at least 2 bytes a score.
  const bool holds_scores =
      held >= shape->layers * shape->tokens * (shape->score_bytes() / 3 + 8 * shape->hidden);
  if (!holds_scores && summary.traits.or_zero(store::Trait::eager_attention) == 0) {
    return std::nullopt;
  }
  return Scores{fmt::format("Attention writes out its scores, {0:.0f}×{0:.0f} for each head.",
                            shape->sequence),
                held};
}

}  // namespace

std::optional<Finding> slow_precision(const Summary& summary) {
  const store::Processor& processor = summary.devices.processor;
  if (!is_judged(summary) ||
      (processor.precision != "float32" && processor.precision != "tfloat32")) {
    return std::nullopt;
  }
  const auto own = steps::peak_rate_of(processor.device, processor.precision);
  const auto half = steps::peak_rate_of(processor.device, "float16");
  // Even at their peak rate, the matrix products take this share of a step.
  std::optional<double> share = profiled_share(summary, KernelClass::matmul);
  const bool is_profiled = share.has_value();
  const auto flops = summary.steady.derived.get(steps::Derived::own_flops);
  if (!share && own && flops)
    share = steps::ratio(std::optional(*flops / *own), to_seconds(summary.steady.total_ns()));
  if (!share || !own || !half) return std::nullopt;
  const double saved = std::min(*share, 1.0) * (1 - *own / *half);
  if (saved < 0.15) return std::nullopt;
  const std::string evidence = fmt::format(
      "Matrix products run in {} and take {}{} of a step. In 16 bits this device does them up to "
      "{:.0f} times as fast.",
      processor.precision == "float32" ? "float32 without TF32" : "TF32",
      is_profiled ? "" : "at least ", format_percent(std::min(*share, 1.0), 1), *half / *own);
  const bool has_bfloat16 = steps::peak_rate_of(processor.device, "bfloat16").has_value();
  std::string text =
      has_bfloat16
          ? "Run forward under torch.autocast(\"cuda\", dtype=torch.bfloat16)."
          : "Run forward under torch.autocast(\"cuda\", dtype=torch.float16), with a GradScaler.";
  text += " That changes what the model learns a little, since products are rounded to 16 bits.";
  if (has_bfloat16 && processor.precision == "float32") {
    text +=
        " If it must stay in float32, torch.set_float32_matmul_precision(\"high\") allows TF32.";
  }
  const double saved_s = saved * steps_s(summary);
  return costing_time(summary, "slow_precision", evidence, saved_s,
                      {text, {}, mixed_precision(summary, has_bfloat16, saved_s)});
}

std::optional<Finding> slow_attention(const Summary& summary) {
  if (summary.devices.ranks.empty() || !summary.memory.peak) return std::nullopt;
  const Peak& peak = *summary.memory.peak;
  const std::optional<Scores> scores = scores_of(summary, peak);
  // Most fused kernels take only 16 bits, so in float32 the precision is the cause.
  const bool is_for_precision = summary.devices.processor.precision.ends_with("32") &&
                                summary.traits.or_zero(store::Trait::eager_attention) == 0 &&
                                slow_precision(summary);
  if (!scores || is_for_precision) return std::nullopt;
  const double memory_share = scores->bytes / std::max(static_cast<double>(peak.bytes), 1.0);
  std::string message =
      scores->evidence + " A fused kernel never does, and is several times as fast.";
  if (memory_share >= 0.1) {
    message += fmt::format(" Attention holds {}, {} of the peak.",
                           format_bytes(static_cast<std::int64_t>(std::min(scores->bytes, 1e18))),
                           format_percent(std::min(memory_share, 1.0), 1));
  }
  const std::optional<double> share = profiled_share(summary, KernelClass::elementwise);
  if (share) {
    message +=
        fmt::format(" In the profile, softmax and other elementwise kernels take {} of a step.",
                    format_percent(*share, 1));
  }
  Advice advice{
      "Use torch.nn.functional.scaled_dot_product_attention. If you do, its inputs make it fall "
      "back on plain operators: torch.nn.attention.sdpa_kernel(FLASH_ATTENTION) says why."};
  // Release 0.1 noted neither the framework nor which attention the model asks for.
  if (!summary.framework || summary.traits.or_zero(store::Trait::eager_attention) != 0) {
    advice.by_framework[kTransformers] =
        "Load the model with attn_implementation=\"sdpa\" or \"flash_attention_2\", and leave "
        "output_attentions off.";
  }
  return Finding{
      .kind = "slow_attention",
      .message = message,
      .next_step = advice_for(summary, advice),
      .cost_bytes = scores->bytes > 0
                        ? std::optional(static_cast<std::int64_t>(std::min(scores->bytes, 1e18)))
                        : std::nullopt,
      .weight = std::min(share.value_or(std::max(memory_share, 0.25)), 1.0)};
}

std::optional<Finding> needless_recompute(const Summary& summary) {
  const std::optional<double> fullness = device_fullness(summary);
  if (summary.traits.or_zero(store::Trait::recomputes) == 0 || !is_judged(summary) || !fullness ||
      slow_attention(summary) || out_of_memory(summary)) {
    return std::nullopt;
  }
  // Checkpointing keeps one hidden state for each layer, of the few dozen that it would.
  constexpr double kMostKeptForEach = 60;
  const std::optional<TransformerShape> shape = transformer_shape_of(summary);
  const auto kept = summary.memory.max[store::index_of(Category::activations)];
  if (!shape && !kept) return std::nullopt;
  const double more = shape ? shape->layers * shape->tokens * shape->most_activation_bytes()
                            : kMostKeptForEach * static_cast<double>(*kept);
  const auto limit = static_cast<double>(summary.memory.limit_bytes.value_or(0));
  if (*fullness + more / limit > 0.8) return std::nullopt;
  const double again_s = recompute_s(summary);
  if (again_s < 0.08 * summary.steady.step_s()) return std::nullopt;
  return costing_time(
      summary, "needless_recompute",
      fmt::format(
          "Gradient checkpointing runs forward twice, for about {} of a {} step, to save "
          "memory that is not short: {} of the device is in use at the peak, and without it "
          "that should stay under {}.",
          format_seconds(again_s), format_seconds(summary.steady.step_s()),
          format_percent(*fullness, 1), format_percent(*fullness + more / limit, 1)),
      again_s * static_cast<double>(summary.steps.count),
      {"Turn gradient checkpointing off where the model is made.", {}, stop_recomputing(summary)});
}

std::optional<Finding> unfused(const Summary& summary) {
  const std::optional<KernelMix> kernels = kernel_mix_of(summary);
  if (!kernels || !is_judged(summary) || slow_attention(summary)) return std::nullopt;
  const double share = kernels->share_of(KernelClass::elementwise);
  const double busy = summary.devices.busy.value_or(1);
  // Where the device mostly idles, faster kernels gain nothing.
  if (share < 0.4 || busy < 0.75) return std::nullopt;
  const std::optional<Remedy> liger = liger_kernels(summary);
  return costing_time(
      summary, "unfused",
      fmt::format("Elementwise kernels take {} of the device's working time, and matrix products "
                  "{}. Each reads and writes whole tensors, and fusing them saves about half.",
                  format_percent(share, 1),
                  format_percent(kernels->share_of(KernelClass::matmul), 1)),
      share * busy / 2 * steps_s(summary),
      {summary.compiles.empty()
           ? "Compile the model with torch.compile, or use fused kernels for its norms, "
             "activations and loss."
           : "Use fused kernels for the norms, activations and loss that torch.compile left out.",
       {},
       liger ? liger : compiling(summary)});
}

}  // namespace stepscope::analyze
