#include "analyze/flops.hpp"

#include "analyze/gaps.hpp"
#include "analyze/peak_rates.hpp"
#include "analyze/throughput.hpp"

namespace stepscope::analyze {
namespace {

std::optional<double> peak_of(const store::Processor& processor) {
  if (processor.given_peak > 0) return processor.given_peak;
  return peak_rate_of(processor.device, processor.precision);
}

/// Ranks that share a batch each record all of its FLOPs.
std::optional<double> own_flops(const store::StepFigures& steps, std::int64_t ranks_per_batch) {
  const std::optional<std::int64_t> flops = steps.get(store::StepField::flops);
  if (!flops) return std::nullopt;
  return static_cast<double>(*flops) / static_cast<double>(ranks_per_batch);
}

std::optional<double> ratio(std::optional<double> part, double whole) {
  return part && whole > 0 ? std::optional(*part / whole) : std::nullopt;
}

std::string why_no_peak(const store::Processor& processor) {
  if (processor.precision.empty() && peak_rate_of(processor.device, "float16")) {
    return "the precision of the model's matrix products was not seen; set peak_flops";
  }
  return "no peak FLOP/s is known for " +
         (processor.device.empty() ? "this device" : processor.device) +
         (processor.precision.empty() ? "" : " in " + processor.precision) + "; set peak_flops";
}

}  // namespace

Flops flops_of(const store::StepFigures& steps, const store::Processor& processor,
               std::int64_t ranks_per_batch) {
  Flops flops{.total = own_flops(steps, ranks_per_batch), .peak = peak_of(processor)};
  flops.per_second = ratio(flops.total, to_seconds(duration_ns(steps)));
  flops.mfu = ratio(flops.per_second, flops.peak.value_or(0));
  return flops;
}

void FlopsTally::add(const store::ProcessLog& log) {
  const std::int64_t ranks_per_batch = log.ranks_per_batch();
  std::int64_t known = 0;
  std::int64_t unknown = 0;
  double seconds = 0;
  for (const store::Step& step : log.steps) {
    if (const std::optional<double> flops = own_flops(step.figures, ranks_per_batch)) {
      ++known;
      flops_ += *flops;
      seconds += to_seconds(duration_ns(step.figures));
    } else if (step.outcome != store::StepOutcome::unfinished) {
      ++unknown;
    }
  }
  steps_ += known + unknown;
  unknown_steps_ += unknown;
  if (unknown > 0 && why_unknown_.empty()) why_unknown_ = log.flops.unknown.why;
  if (known == 0) return;

  Attempt& attempt = attempts_[log.process.attempt];
  attempt = {attempt.device_seconds + seconds, attempt.ranks + 1};
  if (const std::optional<double> peak = peak_of(log.flops.processor)) {
    capacity_ += *peak * seconds;
  } else {
    without_peak_ = log.flops.processor;
  }
}

void FlopsTally::finish(Summary& summary) {
  const std::string why =
      why_unknown_.empty()
          ? "no pass of a watched model was seen; watch the model, and if it runs inside a "
            "compiled function, give count_tokens the batch, or its slots and samples"
          : why_unknown_;
  if (attempts_.empty())
    return explain(summary, "flops", steps_ > 0 ? why : "no step was completed");
  if (unknown_steps_ > 0) {
    explain(summary, "flops",
            "the figures leave out " + std::to_string(unknown_steps_) + " of the " +
                std::to_string(steps_) + " steps that ranks recorded: " + why);
  }

  double seconds = 0;
  double device_seconds = 0;
  for (const auto& [number, attempt] : attempts_) {
    seconds += attempt.device_seconds / attempt.ranks;
    device_seconds += attempt.device_seconds;
  }
  summary.flops = {.total = flops_, .per_second = ratio(flops_, seconds)};
  if (seconds <= 0) explain(summary, "flops.per_second", "the steps took no time");
  if (without_peak_) return explain(summary, "flops.mfu", why_no_peak(*without_peak_));
  summary.flops.mfu = ratio(flops_, capacity_);
  summary.flops.peak = ratio(capacity_, device_seconds);
}

}  // namespace stepscope::analyze
