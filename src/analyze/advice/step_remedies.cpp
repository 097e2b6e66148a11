#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "analyze/advice/remedies.hpp"
#include "analyze/advice/trainer.hpp"
#include "analyze/findings/findings.hpp"
#include "analyze/findings/transformer_shape.hpp"

namespace stepscope::analyze {
namespace {

using store::Trait;

constexpr const char* kAccumulation = "gradient_accumulation_steps";

struct Batching {
  std::string setting;
  std::int64_t rows = 0;
  std::int64_t passes = 0;

  [[nodiscard]] Json changed_to(std::int64_t new_rows, std::int64_t new_passes) const {
    Json change = Json::object();
    if (new_rows != rows) change[setting] = new_rows;
    if (new_passes != passes) change[kAccumulation] = new_passes;
    return change;
  }
};

std::optional<Batching> batching_of(const Trainer& trainer) {
  const std::string setting = trainer.is(kTorchtune) ? "batch_size" : "per_device_train_batch_size";
  Batching batching{setting, trainer.count(setting), trainer.count(kAccumulation)};
  // Online trainers tie these to how they sample, and the other two leave no choice.
  if (batching.rows < 1 || batching.passes < 1 || trainer.has("num_generations") ||
      trainer.is_on("auto_find_batch_size") || trainer.is_on("optimizer_in_bwd")) {
    return std::nullopt;
  }
  return batching;
}

std::string effect_of_new_batches(const Trainer& trainer, std::int64_t before, std::int64_t after) {
  if (after != before) {
    return fmt::format(
        "a step then has {} rows on each device, not {}, so the learning rate may need tuning.",
        after, before);
  }
  return trainer.is_from("sentence_transformers")
             ? "most of its losses compare the rows of one micro-batch."
             : "";
}

/// The parts of a run's peak, and the most that each category ever held.
struct Footprint {
  double lasting = 0;    ///< Weights, optimizer state and the rest.
  double gradients = 0;  ///< All of them.
  double of_batch = 0;   ///< At the peak.
  double most_of_batch = 0;
  /// Whether the peak is where the batch holds most, so that it shrinks and grows with the batch.
  bool follows_batch = false;
  double peak = 0;
};

std::optional<Footprint> footprint_of(const Summary& summary) {
  const std::optional<Peak>& peak = summary.memory.peak;
  if (!peak || !peak->by_category || summary.steps.count < 2) return std::nullopt;
  const auto at_peak = [&](Category category) {
    return static_cast<double>((*peak->by_category)[store::index_of(category)]);
  };
  const auto most = [&](Category category) {
    return static_cast<double>(summary.memory.max[store::index_of(category)].value_or(0));
  };
  // Backward turns activations into temporaries of a like size. Far larger ones are the weights'.
  const double of_batch = at_peak(Category::activations) + at_peak(Category::temporaries);
  const double kept = most(Category::activations);
  return Footprint{
      at_peak(Category::parameters) + at_peak(Category::optimizer) + at_peak(Category::other),
      most(Category::gradients),
      of_batch,
      kept + most(Category::temporaries),
      peak->phase != "optimizer" && of_batch >= 0.5 * kept && of_batch <= 3 * kept,
      static_cast<double>(peak->bytes)};
}

/// With micro-batches of `scale` times the rows. Between several, the gradients stay.
std::optional<std::int64_t> peak_with(const Summary& summary, double scale, bool accumulates) {
  const std::optional<Footprint> now = footprint_of(summary);
  if (!now || !now->follows_batch) return std::nullopt;
  const double of_batch = scale * now->of_batch;
  return whole_number(now->lasting + (accumulates ? now->gradients + of_batch
                                                  : std::max(now->gradients, of_batch)));
}

/// The name of the setting, of those that it has had.
std::string recompute_setting(const Trainer& trainer) {
  if (trainer.is(kTorchtune)) return "enable_activation_checkpointing";
  return trainer.has("activation_checkpointing") ? "activation_checkpointing"
                                                 : "gradient_checkpointing";
}

double all_steps(const Summary& summary, double step_s) {
  return step_s * static_cast<double>(summary.steps.count);
}

}  // namespace

std::optional<Remedy> smaller_micro_batches(const Summary& summary) {
  const Trainer trainer(summary);
  const std::optional<Batching> now = batching_of(trainer);
  // KTO needs two rows in a pass.
  if (!now || now->rows < (trainer.has("desirable_weight") ? 4 : 2)) return std::nullopt;
  const std::int64_t whole = now->rows * now->passes;
  std::int64_t rows = now->rows / 2;
  while (whole % rows != 0) --rows;
  return Remedy{now->changed_to(rows, whole / rows),
                ", which splits the same step into smaller passes.",
                effect_of_new_batches(trainer, whole, whole),
                {.peak_bytes = peak_with(
                     summary, static_cast<double>(rows) / static_cast<double>(now->rows), true)}};
}

std::optional<Remedy> larger_micro_batches(const Summary& summary, double busy) {
  constexpr double kFullEnough = 0.8;
  const Trainer trainer(summary);
  const std::optional<Batching> now = batching_of(trainer);
  const std::optional<Footprint> memory = footprint_of(summary);
  const std::optional<double> fullness = device_fullness(summary);
  if (!now || !memory || !fullness) return std::nullopt;
  const double room =
      (kFullEnough - *fullness) * static_cast<double>(summary.memory.limit_bytes.value_or(0));
  // Up to where the device is busy, and as far as the memory surely goes.
  const double fitting = (memory->peak + room - memory->lasting - memory->gradients) /
                         std::max(memory->most_of_batch, 1.0);
  const auto most = std::llround(
      std::floor(std::clamp(std::min(1.5 / std::max(busy, 0.01), fitting), 0.0, 64.0)));
  // Fewer passes leave the step as it is, so those come first.
  std::int64_t factor = std::min<std::int64_t>(most, now->passes);
  while (factor > 1 && now->passes % factor != 0) --factor;
  const std::int64_t passes = now->passes / std::max<std::int64_t>(factor, 1);
  if (factor < 2)
    factor = static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(most)));
  if (factor < 2) return std::nullopt;
  const auto scale = static_cast<double>(factor);
  return Remedy{
      now->changed_to(factor * now->rows, passes),
      ": a larger batch is nearly free until the device is busy, and there is memory for it.",
      effect_of_new_batches(trainer, now->rows * now->passes, factor * now->rows * passes),
      {speedup_from(summary, all_steps(summary, summary.steady.step_s() *
                                                    (1 - std::max(1 / scale, busy / 0.9)))),
       peak_with(summary, scale, passes > 1)}};
}

std::optional<Remedy> more_accumulation(const Summary& summary, double step_s, double moving_s) {
  const Trainer trainer(summary);
  const std::optional<Batching> now = batching_of(trainer);
  if (!now) return std::nullopt;
  const std::int64_t factor = moving_s > step_s / 2 ? 4 : 2;
  const double saved_s =
      (moving_s + summary.steady.phase_s("optimizer")) * (1 - 1 / static_cast<double>(factor));
  return Remedy{
      now->changed_to(now->rows, factor * now->passes),
      ", so that gradients are reduced less often.",
      effect_of_new_batches(trainer, now->rows * now->passes, factor * now->rows * now->passes),
      {speedup_from(summary, all_steps(summary, saved_s)), peak_with(summary, 1, true)}};
}

double recompute_s(const Summary& summary) {
  const auto phase_s = [&](Phase phase) {
    const auto on_device =
        summary.steady.figures.get(store::device_time_field(store::id_of(phase)));
    return summary.steady.mean_s(on_device.value_or(summary.steady.phase_ns(store::id_of(phase))));
  };
  // Backward runs most of forward again, and then does up to twice as much itself.
  const bool recomputes = summary.traits.or_zero(Trait::recomputes) != 0;
  return 0.85 * std::min(phase_s(Phase::forward), phase_s(Phase::backward) / (recomputes ? 2 : 1));
}

std::optional<Remedy> start_recomputing(const Summary& summary, std::optional<double> kept_bytes) {
  const Trainer trainer(summary);
  const std::string setting = recompute_setting(trainer);
  if (summary.traits.or_zero(Trait::recomputes) != 0 || !trainer.is_off(setting) ||
      trainer.is_on("fsdp_config.activation_checkpointing") || trainer.fact("can_recompute") == 0) {
    return std::nullopt;
  }
  Remedy remedy{{{setting, true}}, ", which runs each layer's forward a second time instead."};
  if (summary.steady.steps >= kFewestSteadySteps) {
    remedy.expected.speedup = speedup_from(summary, -all_steps(summary, recompute_s(summary)));
  }
  const std::optional<Footprint> now = footprint_of(summary);
  const std::optional<TransformerShape> shape = transformer_shape_of(summary);
  if (now && shape && kept_bytes) {
    // Each layer keeps its input. The peak is then at the loss, or in the backward of one layer.
    const double inputs = shape->layers * shape->tokens * shape->hidden * shape->element_bytes;
    const double in_layer = now->lasting + now->gradients + 1.5 * *kept_bytes / shape->layers;
    remedy.expected.peak_bytes = whole_number(inputs + std::max(now->peak - *kept_bytes, in_layer));
  }
  return remedy;
}

std::optional<Remedy> stop_recomputing(const Summary& summary) {
  const Trainer trainer(summary);
  const std::string setting = recompute_setting(trainer);
  if (!trainer.is_on(setting)) return std::nullopt;
  Remedy remedy{{{setting, false}}, "."};
  remedy.expected.speedup = speedup_from(summary, all_steps(summary, recompute_s(summary)));
  const std::optional<Footprint> now = footprint_of(summary);
  const std::optional<TransformerShape> shape = transformer_shape_of(summary);
  if (now && now->follows_batch && shape && !shape->has_adapters) {
    remedy.expected.peak_bytes =
        whole_number(now->peak + shape->layers * shape->tokens * shape->activation_bytes());
  }
  return remedy;
}

std::optional<Remedy> mixed_precision(const Summary& summary, bool has_bfloat16, double saved_s) {
  const Trainer trainer(summary);
  Remedy remedy{{}, ".", "products are then rounded to 16 bits.", {speedup_from(summary, saved_s)}};
  if (trainer.is(kLightning)) {
    remedy.change["precision"] = has_bfloat16 ? "bf16-mixed" : "16-mixed";
  } else if (trainer.is(kTorchtune) && has_bfloat16 && trainer.value("dtype") == "fp32") {
    remedy.change["dtype"] = "bf16";
  } else if (trainer.is_off("bf16") && trainer.is_off("fp16")) {
    remedy.change[has_bfloat16 ? "bf16" : "fp16"] = true;
    if (has_bfloat16 && summary.devices.processor.precision == "float32") {
      remedy.why = ". If it must stay in float32, tf32=True allows TF32.";
    }
  }
  return remedy.change.is_null() ? std::nullopt : std::optional(remedy);
}

std::optional<Remedy> compiling(const Summary& summary) {
  const Trainer trainer(summary);
  const std::string setting = trainer.is(kTorchtune) ? "compile" : "torch_compile";
  if (!trainer.is_off(setting) || !summary.compiles.empty()) return std::nullopt;
  return Remedy{{{setting, true}},
                ", which fuses kernels and launches fewer. Compiling takes minutes."};
}

std::optional<Remedy> liger_kernels(const Summary& summary) {
  const Trainer trainer(summary);
  // TRL turns Liger's loss off, and is dropping the option.
  if (!trainer.is_off("use_liger_kernel") || trainer.fact("has_liger") != 1 ||
      trainer.is_from("trl") || summary.devices.ranks.empty()) {
    return std::nullopt;
  }
  return Remedy{
      {{"use_liger_kernel", true}},
      ", which fuses the norms and activations, and whose loss never holds all the logits."};
}

}  // namespace stepscope::analyze
