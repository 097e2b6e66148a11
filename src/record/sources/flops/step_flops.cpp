#include "record/sources/flops/step_flops.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

namespace stepscope::record {
namespace {

constexpr std::size_t kMaxCosts = 256;
/// Following a pass takes time, so past this many the nearest in length stands in.
constexpr std::ptrdiff_t kMostLengths = 32;

double length_of(const BatchSize& size) { return std::max(size[Stream::tokens].length, 1.0); }

double ratio_between(double a, double b) { return std::max(a, b) / std::min(a, b); }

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
  const double length = length_of(pending_->size);
  const Known* nearest = nullptr;
  double distance = 0;
  std::ptrdiff_t lengths = 0;
  for (const Known& known : costs_) {
    if (known.key != pending_->key) continue;
    const double ratio = known.length > 0 ? ratio_between(known.length, length) : 1;
    if (lengths++ > 0 && ratio >= distance) continue;
    nearest = &known;
    distance = ratio;
  }
  if (nearest == nullptr || (distance > 1.06 && lengths < kMostLengths)) return false;
  add_batch(*pending_, nearest->cost);
  return true;
}

bool StepFlops::confirms_formula(const Pending& batch, const FlopCost& cost) const {
  // Lengths that are whole numbers of chunks would agree though others do not.
  const auto is_round = [](double length) { return std::fmod(length, 16) == 0; };
  const double length = length_of(batch.size);
  const double flops = cost.of(batch.size).value_or(0);
  bool is_far = false;
  bool is_odd = !is_round(length);
  for (const Known& known : costs_) {
    if (known.key != batch.key || !known.cost || known.length <= 0) continue;
    if (std::abs(known.cost->of(batch.size).value_or(0) - flops) > 0.003 * flops) return false;
    is_far |= ratio_between(known.length, length) >= 1.3;
    is_odd |= !is_round(known.length);
  }
  return is_far && is_odd;
}

void StepFlops::learn(std::optional<FlopCost> cost, bool is_of_one_pass) {
  if (!pending_) return;
  const bool holds_for_all = !is_of_one_pass || !cost || confirms_formula(*pending_, *cost);
  if (holds_for_all) {
    std::erase_if(costs_, [key = pending_->key](const Known& known) { return known.key == key; });
  }
  if (costs_.size() == kMaxCosts) costs_.erase(costs_.begin());
  costs_.push_back({pending_->key, std::move(cost), holds_for_all ? 0 : length_of(pending_->size)});
  add_batch(*pending_, costs_.back().cost);
}

void StepFlops::add_batch(const Pending& batch, const std::optional<FlopCost>& cost) {
  if (batch.size.document_pairs == 0) {
    last_packed_ = cost ? std::optional(std::pair(*cost, batch.size)) : std::nullopt;
  }
  add(batch.step, batch.given, cost ? cost->of(batch.size) : std::nullopt);
  pending_.reset();
}

void StepFlops::add_counts(std::int64_t step, const TokenCounts& counts) {
  if (cost_of_counts_ && counts.slots) add(step, /*given=*/true, cost_of_counts_->of(counts));
}

void StepFlops::add_document_pairs(std::int64_t step, bool given, double pairs) {
  if (!last_packed_) return;
  auto [cost, size] = *last_packed_;
  const double without = cost.of(size).value_or(0);
  size.document_pairs = pairs;
  add(step, given, cost.of(size).value_or(0) - without);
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
