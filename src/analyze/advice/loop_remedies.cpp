#include <algorithm>
#include <cmath>

#include "analyze/advice/remedies.hpp"
#include "analyze/advice/trainer.hpp"
#include "base/limits.hpp"

namespace stepscope::analyze {
namespace {

using store::StepField;

constexpr const char* kOtherOrder = "a batch then holds examples of like length.";

/// The cores that one rank has, of those that it shares with the others on its host.
double cores_of(const Summary& summary) {
  const Json environment = parse_json(summary.environment_json, kMaxConfigDepth).value_or(Json());
  const Json::json_pointer place("/hardware/cores");
  const bool is_known = environment.contains(place) && environment.at(place).is_number();
  const auto ranks =
      std::ranges::count(summary.ranks, summary.ranks.front().host, &RankSummary::host);
  return std::max((is_known ? environment.at(place).get<double>() : 1) / static_cast<double>(ranks),
                  1.0);
}

/// The processor time of a steady step in the first rank's own process.
double step_cpu_s(const Summary& summary) {
  const Time& time = summary.throughput.time;
  const double cpu_s = summary.system.cpu_s.value_or(0) / static_cast<double>(summary.ranks.size());
  const double cores = (cpu_s - time.of("startup")) / std::max(training_s(summary), 1e-9);
  return std::max(cores, 0.0) * summary.steady.step_s();
}

/// How a run repeats a phase outside its steps: a setting's name, and the steps between.
struct Period {
  std::string setting;
  std::int64_t steps = 0;
};

Period period_of(const Trainer& trainer, const std::string& phase, std::int64_t planned_steps) {
  const bool saves = phase == "checkpoint";
  if (trainer.is(kLightning) && !saves) {
    return {"val_check_interval", trainer.fact("val_check_interval").value_or(0)};
  }
  if (trainer.is(kTorchtune)) {
    const std::string setting = saves ? "save_every_n_steps" : "run_val_every_n_steps";
    return {setting, trainer.count(setting)};
  }
  const std::string verb = saves ? "save" : "eval";
  if (trainer.value(verb + "_strategy") != "steps") return {};
  const Json given = trainer.value(verb + "_steps");
  const bool is_share = given.is_number() && given > 0 && given < 1;
  return {verb + "_steps",
          is_share
              ? std::llround(std::ceil(given.get<double>() * static_cast<double>(planned_steps)))
              : trainer.count(verb + "_steps")};
}

}  // namespace

std::optional<double> speedup_from(const Summary& summary, double saved_s) {
  const double whole_s = training_s(summary);
  return saved_s < whole_s ? std::optional(whole_s / (whole_s - saved_s)) : std::nullopt;
}

std::optional<Remedy> more_loader_workers(const Summary& summary, double data_s) {
  constexpr double kMostWorkers = 16;
  const Trainer trainer(summary);
  // Each worker of a dataset without a length would read all of it, unless it is written for that.
  if (!trainer.has("dataloader_num_workers") || trainer.fact("has_length") == 0)
    return std::nullopt;
  const auto now = static_cast<double>(trainer.count("dataloader_num_workers"));
  const double step_s = summary.steady.step_s();
  const double rest_s = std::max(step_s - data_s, 1e-6);
  const double loading_s = now > 0 ? now * step_s : data_s;  // A step's batches, for one worker.
  const std::optional<LoaderUse>& loader = summary.ranks.front().loader;
  const double workers_cpu_s = now > 0 && loader ? loader->busy.value().value_or(1) * loading_s : 0;
  // However many there are, the step waits for the rest of its work, and for cores.
  const double least_s =
      std::max(rest_s, (step_cpu_s(summary) + workers_cpu_s) / cores_of(summary));
  const double workers = std::min(std::ceil(1.25 * loading_s / least_s), kMostWorkers);
  const double new_step_s = std::max(least_s, loading_s / workers);
  if (workers <= now || new_step_s > 0.9 * step_s) return std::nullopt;
  Remedy remedy{{{"dataloader_num_workers", std::llround(workers)}},
                ", so that batches are made while the model trains."};
  if (trainer.is_off("dataloader_persistent_workers")) {
    remedy.change["dataloader_persistent_workers"] = true;
  }
  // Nothing hides the first batch.
  remedy.expected.speedup =
      speedup_from(summary, (step_s - new_step_s) * static_cast<double>(summary.steps.count - 1));
  return remedy;
}

bool has_fixed_width(const Summary& summary) {
  const auto width = [](const StepRow& steps) {
    return steps.figures.or_zero(StepField::slots) /
           std::max(steps.figures.or_zero(StepField::samples), 1.0);
  };
  const std::vector<StepRow>& series = summary.steady_series;
  return series.size() > 1 && std::ranges::all_of(series, [&](const StepRow& steps) {
           return width(steps) == width(series.front());
         });
}

std::optional<Remedy> batches_of_like_length(const Summary& summary) {
  const Trainer trainer(summary);
  if (trainer.fact("can_group_by_length") != 1 || has_fixed_width(summary)) return std::nullopt;
  if (trainer.value("train_sampling_strategy") == "random") {
    return Remedy{{{"train_sampling_strategy", "group_by_length"}}, ".", kOtherOrder};
  }
  if (trainer.has("train_sampling_strategy") || !trainer.is_off("group_by_length"))
    return std::nullopt;
  return Remedy{{{"group_by_length", true}}, ".", kOtherOrder};
}

std::optional<Remedy> less_padding(const Summary& summary, double padded, double passes_s) {
  // The sampler sorts fifty batches at a time, which leaves about this much.
  constexpr double kPaddingLeft = 0.08;
  if (std::optional<Remedy> remedy = batches_of_like_length(summary)) {
    // On a device that waits for its host, fewer slots gain nothing.
    if (summary.devices.ranks.empty() || summary.devices.busy.value_or(0) >= 0.8) {
      remedy->expected.speedup =
          speedup_from(summary, passes_s * (1 - (1 - padded) / (1 - kPaddingLeft)));
    }
    return remedy;
  }
  const Trainer trainer(summary);
  const std::string fuller = "a step then holds more examples, so an epoch has fewer steps.";
  if (trainer.is_from("trl") && trainer.is_off("packing") && trainer.is_on("max_length") &&
      trainer.fact("can_pack") == 1) {
    return Remedy{{{"packing", true}}, ", which puts several examples in each row.", fuller};
  }
  if (trainer.is(kTorchtune) && trainer.has("dataset._component_") &&
      !trainer.is_on("dataset.packed") && trainer.is_on("tokenizer.max_seq_len")) {
    return Remedy{{{"dataset.packed", true}}, ", which puts several examples in each row.", fuller};
  }
  return std::nullopt;
}

std::optional<Remedy> less_often(const Summary& summary, const std::string& phase, double seconds) {
  constexpr double kTolerableShare = 0.1;
  const Trainer trainer(summary);
  const std::int64_t steps = summary.steps.count;
  const std::int64_t planned = std::max(progress_of(summary).planned_steps.value_or(0), steps);
  const auto [setting, period] = period_of(trainer, phase, planned);
  // Lightning refuses an interval that is longer than an epoch.
  const std::int64_t longest =
      std::min(planned, trainer.fact("longest_interval").value_or(planned));
  if (period <= 0 || longest / period < 2) return std::nullopt;
  const double wanted = seconds / (kTolerableShare * std::max(training_s(summary) - seconds, 1e-9));
  const std::int64_t most = longest / period;
  const std::int64_t next =
      period * std::llround(std::clamp(wanted, 2.0, static_cast<double>(most)));
  Remedy remedy{{{setting, next}},
                phase == "checkpoint" ? ". A restart then goes back further." : "."};
  if (trainer.is_on("load_best_model_at_end")) {
    remedy.learning = "the best checkpoint is then chosen among fewer.";
    // The Trainer then saves only at steps that it evaluates.
    const std::int64_t saves = period_of(trainer, "checkpoint", planned).steps;
    if (saves > 0 && phase != "checkpoint" && saves % next != 0) {
      remedy.change["save_steps"] = (saves + next - 1) / next * next;
    }
  }
  // The Trainer also saves and evaluates at its last step.
  const auto times = [&](std::int64_t every) {
    const std::int64_t count = (planned + (trainer.is(kTransformers) ? every - 1 : 0)) / every;
    return static_cast<double>(count);
  };
  remedy.expected.speedup = speedup_from(summary, seconds * (1 - times(next) / times(period)));
  return remedy;
}

std::optional<Remedy> more_checkpoints(const Summary& summary) {
  const Trainer trainer(summary);
  const auto [setting, period] = period_of(trainer, "checkpoint", 0);
  if (period < 2 || trainer.is_on("load_best_model_at_end")) return std::nullopt;
  return Remedy{{{setting, period / 2}}, ", so that a restart goes back less far."};
}

std::optional<Remedy> no_data_skip(const Summary& summary, double seconds) {
  if (!Trainer(summary).is_off("ignore_data_skip")) return std::nullopt;
  return Remedy{{{"ignore_data_skip", true}},
                ", or use a dataset with a length, which is skipped without being read.",
                "with that setting, the data starts over.",
                {.speedup = speedup_from(summary, seconds)}};
}

std::optional<Remedy> halved(const Summary& summary, const std::string& setting) {
  const std::int64_t count = Trainer(summary).count(setting);
  return count > 1 ? std::optional(Remedy{{{setting, count / 2}}, "."}) : std::nullopt;
}

}  // namespace stepscope::analyze
