// Findings about a run that is not set up to do what it is meant to.
#include <fmt/format.h>

#include "analyze/findings/findings.hpp"

namespace stepscope::analyze {

std::optional<Finding> no_supervised_tokens(const Summary& summary) {
  const TokenCounts& counts = summary.throughput.counts;
  if (counts.supervised != 0 || counts.real.value_or(0) <= 0 || summary.steps.count < 2) {
    return std::nullopt;
  }
  return Finding{
      .kind = "no_supervised_tokens",
      .message = fmt::format("Every label of its {} tokens is masked, so the run learns nothing.",
                             format_count(counts.real.value_or(0))),
      .next_step = advice_for(
          summary, {"Print one batch's labels. Truncation may cut off every answer, or the mark of "
                    "where an answer starts may not match its tokens."}),
      .weight = kFatal};
}

std::optional<Finding> data_parallel(const Summary& summary) {
  if (summary.traits.or_zero(store::Trait::data_parallel) == 0) return std::nullopt;
  return Finding{
      .kind = "data_parallel",
      .message =
          "One process drives several devices through nn.DataParallel, which copies "
          "the model in every pass. Memory and device time are of the first device alone.",
      .next_step =
          "Launch one process for each device, with torchrun or accelerate launch, so that DDP is "
          "used.",
      .weight = 0.3};
}

std::optional<Finding> impossible_mfu(const Summary& summary) {
  const double mfu = summary.flops.mfu.value_or(0);
  if (mfu <= 1) return std::nullopt;
  return Finding{
      .kind = "impossible_mfu",
      .message = fmt::format("MFU comes out at {:.0f}%, which cannot be: the peak rate is too low, "
                             "or the FLOPs are too many.",
                             100 * mfu),
      .next_step =
          "Give peak_flops in FLOP/s for one device, such as 989e12, in the precision of "
          "the matrix products. Until then, do not go by MFU.",
      .weight = 0.05};
}

std::optional<Finding> inactive_checkpointing(const Summary& summary) {
  if (summary.traits.or_zero(store::Trait::idle_checkpointing) == 0) return std::nullopt;
  return Finding{.kind = "inactive_checkpointing",
                 .message =
                     "Gradient checkpointing is set but has no effect, because the model "
                     "trains in eval mode. Every activation is kept.",
                 .next_step =
                     "Call model.train() before training: from_pretrained returns a model "
                     "in eval mode. That also turns its dropout on.",
                 .weight = 0.5};
}

}  // namespace stepscope::analyze
