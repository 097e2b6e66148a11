#include "record/sources/flops/step_flops.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

namespace stepscope::record {
namespace {

constexpr std::size_t kMaxCosts = 64;

/// Batches share a cost if they have the same inputs. Work on images and sound does not follow
/// their size exactly, so those must also be within a fifth of one size.
std::uint64_t key_of(std::uint64_t model, const BatchSize& size, bool given) {
  const double values = size[Stream::media].length;
  std::uint64_t key = values >= 1 ? static_cast<std::uint64_t>(4 * std::log2(values)) : 0;
  for (const Extent& extent : size.streams) key = 2 * key + (extent.rows > 0 ? 1 : 0);
  return model ^ (2 * key + (given ? 1 : 0));
}

std::optional<std::int64_t> to_figure(double flops) {
  if (flops >= 0 && flops < 0x1p63) return std::llround(flops);
  return std::nullopt;
}

}  // namespace

bool StepFlops::estimate(std::uint64_t model) {
  if (pending_ && pending_->given && sees_passes_) pending_.reset();
  if (!pending_) return true;
  pending_->key = key_of(model, pending_->size, pending_->given);
  const auto known = std::ranges::find(costs_, pending_->key, &Known::key);
  if (known == costs_.end()) return false;
  add_batch(*pending_, known->cost);
  return true;
}

void StepFlops::learn(std::optional<FlopCost> cost) {
  if (!pending_) return;
  if (costs_.size() == kMaxCosts) costs_.erase(costs_.begin());
  costs_.push_back({pending_->key, std::move(cost)});
  add_batch(*pending_, costs_.back().cost);
}

void StepFlops::add_batch(const Pending& batch, const std::optional<FlopCost>& cost) {
  if (batch.size.document_pairs) {
    per_document_pair_ = cost ? std::optional(cost->per_document_pair()) : std::nullopt;
  }
  add(batch.step, batch.given, cost ? cost->of(batch.size) : std::nullopt);
  pending_.reset();
}

void StepFlops::add_counts(std::int64_t step, const TokenCounts& counts) {
  if (cost_of_counts_ && counts.slots) add(step, /*given=*/true, cost_of_counts_->of(counts));
}

void StepFlops::add_document_pairs(std::int64_t step, bool given, double pairs) {
  if (per_document_pair_) add(step, given, *per_document_pair_ * pairs);
}

void StepFlops::add(std::int64_t step, bool given, std::optional<double> flops) {
  if (given && sees_passes_) return;
  if (step > times_.last_step()) {
    Sum& sum = given ? given_ : seen_;
    sum = {sum.flops + flops.value_or(0), true, sum.is_whole && flops.has_value()};
  } else if (flops) {
    store::StepFigures late;
    late.add(store::StepField::flops, to_figure(*flops));
    times_.amend(step, late);
  }
}

std::optional<std::int64_t> StepFlops::take() {
  if (pending_) add_batch(*pending_, std::nullopt);
  sees_passes_ |= seen_.has_batch;
  const Sum sum = sees_passes_ ? seen_ : given_;
  seen_ = given_ = {};
  return sum.has_batch && sum.is_whole ? to_figure(sum.flops) : std::nullopt;
}

void StepFlops::discard_seen() {
  seen_ = {};
  pending_.reset();
}

}  // namespace stepscope::record
