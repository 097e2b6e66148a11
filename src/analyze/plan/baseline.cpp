#include "analyze/plan/baseline.hpp"

#include <fmt/format.h>

#include <cmath>

#include "analyze/advice/trainer.hpp"
#include "analyze/findings/findings.hpp"
#include "analyze/summary/settings.hpp"

namespace stepscope::analyze {
namespace {

using store::StepField;
using store::Trait;

std::optional<MeasuredStep> measured_step(const Summary& summary) {
  const StepRow& steady = summary.steady;
  if (steady.steps == 0) return std::nullopt;
  MeasuredStep step{.step_s = steady.step_s()};
  if (summary.devices.ranks.empty()) {
    step.data_s = steady.phase_s("data");
    step.optimizer_s = steady.phase_s("optimizer");
    step.other_s = step.step_s - step.data_s - step.optimizer_s - steady.phase_s("forward") -
                   steady.phase_s("backward");
    return step;
  }
  const DeviceUse& use = summary.devices.ranks.begin()->second;
  if (use.busy.is_shared()) return std::nullopt;
  const DevicePace& pace = use.steady_pace;
  step.data_s = pace.steps > 0 ? pace.starved_s / static_cast<double>(pace.steps) : 0;
  step.other_s = steady.mean_s(steady.derived.or_zero(steps::Derived::exposed_ns));
  if (summary.devices.busy) step.busy_s = *summary.devices.busy * step.step_s;
  return step;
}

/// Sets the sizes of the batch. A run that failed in its first step has only the one that it saw.
void measure_batch(const Summary& summary, Baseline& run) {
  const Settings settings(summary);
  const auto count = [&settings](const char* name) {
    return std::llround(settings.number(std::string("training_args.") + name).value_or(1));
  };
  run.batch_size = count("per_device_train_batch_size");
  run.accumulation = count("gradient_accumulation_steps");
  const Peak peak = summary.memory.peak.value_or(Peak{});
  const std::optional<Whereabouts>& end = summary.attempts.back().ended_in;
  const StepRow& steady = summary.steady;
  const auto rows = static_cast<double>(run.batch_size);
  if (summary.steps.count > 0 && peak.step_slots > 0) {
    run.peak_bytes = peak.bytes;
    run.seq_len = std::llround(peak.step_slots / peak.micro_batches / rows);
  } else if (end && end->batch_shape.size() == 2) {
    run.seq_len = end->batch_shape.back();
  }
  if (const double slots = steady.figures.or_zero(StepField::slots); slots > 0 && run.seq_len > 0) {
    run.fill = slots / (static_cast<double>(steady.steps) * steady.ranks * rows *
                        static_cast<double>(run.accumulation) * static_cast<double>(run.seq_len));
  }
}

const char* why_not_plannable(const Summary& summary) {
  const Settings settings(summary);
  if (!settings.has("training_args.optim") || !settings.has("model_config.model_type")) {
    return "it did not train a transformers model under a Trainer";
  }
  if (summary.models.size() > 1 || summary.throughput.time.of("generation") > 0) {
    return "it runs several models, or generates";
  }
  const std::string trainer = summary.framework ? summary.framework->trainer_class : "";
  if (trainer.starts_with("trl.") && !trainer.ends_with(".SFTTrainer")) {
    return "its trainer's step is more than one pass over a batch";
  }
  if (!summary.compiles.empty() || settings.is_on("training_args.torch_compile")) {
    return "torch.compile chose its kernels";
  }
  if (settings.is_on("training_args.deepspeed") ||
      summary.traits.or_zero(Trait::ranks_per_batch) > 1 ||
      summary.traits.or_zero(Trait::data_parallel) != 0) {
    return "of the ways to use several devices, only DDP and FSDP are modelled";
  }
  return nullptr;
}

}  // namespace

Baseline baseline_of(const Summary& summary) {
  Baseline run;
  const char* why_not = why_not_plannable(summary);
  if (why_not == nullptr) measure_batch(summary, run);
  if (run.seq_len <= 0 || run.batch_size <= 0 || run.accumulation <= 0) {
    throw Error(fmt::format("cannot plan from run {}: {}; give --model instead", summary.run_id,
                            why_not != nullptr ? why_not : "it counted no batch of tokens"));
  }
  run.run_id = summary.run_id;
  run.config_json = summary.config_json;
  if (!summary.devices.ranks.empty())
    run.device = summary.devices.ranks.begin()->second.identity.name;
  run.precision = summary.devices.processor.precision;
  run.world_size = summary.world_size;
  run.is_sharded = summary.traits.or_zero(Trait::is_sharded) != 0;
  run.recomputes = summary.traits.or_zero(Trait::recomputes) != 0;
  // Release 0.1 did not note it, but its tensors tell.
  run.has_eager_attention = summary.traits.or_zero(Trait::eager_attention) != 0 ||
                            (!summary.framework && slow_attention(summary));
  run.tiles_loss = Trainer(summary).fact("tiles_loss") == 1;
  if (summary.model) {
    run.parameters = summary.model->parameters;
    run.trainable_parameters = summary.model->trainable_parameters;
  }
  run.reserved_bytes = summary.devices.reserved_bytes;
  run.step = measured_step(summary);
  return run;
}

}  // namespace stepscope::analyze
