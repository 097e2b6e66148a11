// Adds up the FLOPs of each step, from the size of each batch and the cost of the model it met.
//
// A batch is *pending* from when its size is read until its FLOPs are estimated. That is at once if
// its cost is known, and otherwise when the adapter has worked the cost out, which may take the
// whole pass.
//
// Not every model's work follows its formula: linear attention works in chunks, for one. So a cost
// that came from a pass stands only for batches of about that length, until passes of very
// different lengths have agreed.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "record/clock/step_times.hpp"
#include "record/sources/flops/flop_cost.hpp"

namespace stepscope::record {

class StepFlops {
 public:
  explicit StepFlops(StepTimes& times) : times_(times) {}

  /// The batch of a pass that a hook saw.
  void set_batch(const BatchSize& size) { pending_ = {size, times_.last_step() + 1, false}; }
  /// A batch that the user counted. Those count only in a run where no hook sees a pass.
  void set_given_batch(std::int64_t step, const BatchSize& size) { pending_ = {size, step, true}; }
  /// `model` differs between models, and between a model's sets of trainable weights.
  /// False if the cost of the pending batch is new, and so needs `learn`.
  bool estimate(std::uint64_t model);
  /// Keeps the cost that `estimate` lacked, or that there is none to be had, and adds the batch.
  void learn(std::optional<FlopCost> cost, bool is_of_one_pass = false);
  [[nodiscard]] const BatchSize* pending() const { return pending_ ? &pending_->size : nullptr; }

  /// The cost of the counts that the user gives without a batch.
  void set_cost_of_counts(std::optional<FlopCost> cost) { cost_of_counts_ = std::move(cost); }
  void add_counts(std::int64_t step, const TokenCounts& counts);
  /// For a packed batch that was estimated with no pairs, since a device was still counting them.
  void add_document_pairs(std::int64_t step, bool given, double pairs);

  /// Of the step that is closing. Nothing unless all of its batches have an estimate.
  std::optional<std::int64_t> take();
  /// Forgets passes that turned out not to be training.
  void discard_seen();

 private:
  struct Pending {
    BatchSize size;
    std::int64_t step;
    bool given;
    std::uint64_t key = 0;
  };
  struct Known {
    std::uint64_t key;
    std::optional<FlopCost> cost;
    double length = 0;  ///< Of the pass that it came from; 0 if it holds for all.
  };
  struct Sum {
    double flops = 0;
    bool has_batch = false;
    bool is_whole = true;
  };

  /// Whether a cost from the pending batch's pass shows that one formula holds for all lengths.
  [[nodiscard]] bool confirms_formula(const Pending& batch, const FlopCost& cost) const;
  void add_batch(const Pending& batch, const std::optional<FlopCost>& cost);
  void add(std::int64_t step, bool given, std::optional<double> flops);

  StepTimes& times_;
  std::vector<Known> costs_;  ///< Oldest first.
  std::optional<FlopCost> cost_of_counts_;
  std::optional<Pending> pending_;
  std::optional<std::pair<FlopCost, BatchSize>> last_packed_;
  Sum seen_;
  Sum given_;
  bool sees_passes_ = false;
};

}  // namespace stepscope::record
