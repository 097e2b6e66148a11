// The changes that findings advise. Each gives nothing if the run's trainer has no such setting,
// would not obey it, or has it already.
#pragma once

#include "analyze/advice/advice.hpp"

namespace stepscope::analyze {

/// The run's speedup if `saved_s` of its training time went away.
std::optional<double> speedup_from(const Summary& summary, double saved_s);

// loop_remedies.cpp: of the work around the model.

/// `data_s` is a steady step's wait for data.
std::optional<Remedy> more_loader_workers(const Summary& summary, double data_s);
/// Whether every steady batch has the same width, which no order of the examples then changes.
bool has_fixed_width(const Summary& summary);
/// `padded` is the share of padding in the input, and `passes_s` the run's forward and backward.
std::optional<Remedy> less_padding(const Summary& summary, double padded, double passes_s);
std::optional<Remedy> batches_of_like_length(const Summary& summary);
/// Of "checkpoint" or "evaluation", which took `seconds`.
std::optional<Remedy> less_often(const Summary& summary, const std::string& phase, double seconds);
std::optional<Remedy> more_checkpoints(const Summary& summary);
std::optional<Remedy> no_data_skip(const Summary& summary, double seconds);
/// Halves a count of the Trainer's that has no bearing on training.
std::optional<Remedy> halved(const Summary& summary, const std::string& setting);

// step_remedies.cpp: of the batch and the kernels.

std::optional<Remedy> smaller_micro_batches(const Summary& summary);
/// For a device on which kernels run for the share `busy` of a step.
std::optional<Remedy> larger_micro_batches(const Summary& summary, double busy);
/// `moving_s` of each `step_s` goes to reducing gradients.
std::optional<Remedy> more_accumulation(const Summary& summary, double step_s, double moving_s);
/// A steady step's time in the forward pass that checkpointing repeats, or would.
double recompute_s(const Summary& summary);
/// `kept_bytes` are the activations at the peak that it would drop.
std::optional<Remedy> start_recomputing(const Summary& summary, std::optional<double> kept_bytes);
std::optional<Remedy> stop_recomputing(const Summary& summary);
std::optional<Remedy> mixed_precision(const Summary& summary, bool has_bfloat16, double saved_s);
std::optional<Remedy> compiling(const Summary& summary);
std::optional<Remedy> liger_kernels(const Summary& summary);

}  // namespace stepscope::analyze
