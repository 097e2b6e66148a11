#include "analyze/plan/forecast.hpp"

#include <algorithm>
#include <optional>

#include "record/sources/memory/ledger.hpp"

namespace stepscope::analyze {
namespace {

using namespace memory;

constexpr std::int64_t kLargestBatchSize = 1 << 24;

// Seen by no other event: an allocation's id is below the number of events.
constexpr std::uint64_t kGatheredWeights = ~std::uint64_t{0};
constexpr std::uint64_t kUnreducedGradients = kGatheredWeights - 1;

/// FSDP keeps whole the outermost weights, the running layer and the next one, and in backward the
/// gradients that are not yet reduced. `gradient_bytes` are those that this pass has made so far.
/// Before the first of them the loss is running, and no layer.
void gather_for(Phase phase, std::int64_t gradient_bytes, const Sharding& sharding,
                Ledger& ledger) {
  const auto hold = [&ledger](std::uint64_t id, std::int64_t bytes, Category category) {
    ledger.apply({EventKind::allocate, id, static_cast<std::uint64_t>(bytes)});
    ledger.apply({EventKind::categorize, id, store::index_of(category)});
  };
  ledger.apply({EventKind::free, kGatheredWeights});
  ledger.apply({EventKind::free, kUnreducedGradients});
  if (phase != Phase::forward && phase != Phase::backward) return;
  const std::int64_t layers = phase == Phase::backward && gradient_bytes == 0 ? 1 : 2;
  hold(kGatheredWeights, sharding.rest_bytes + layers * sharding.layer_bytes, Category::parameters);
  hold(kUnreducedGradients,
       std::min(gradient_bytes, sharding.trainable_rest_bytes + sharding.trainable_layer_bytes),
       Category::gradients);
}

}  // namespace

void Rehearsal::enter(Phase phase) {
  phase_ = phase;
  Category category = phase == Phase::forward ? Category::activations : Category::temporaries;
  if (phase == Phase::data) category = Category::other;
  events_.push_back({EventKind::phase, 0, with_category(store::id_of(phase), category)});
}

void Rehearsal::end_step() {
  events_.push_back(
      {EventKind::boundary, 0, static_cast<std::uint64_t>(store::MemoryWindow::step)});
}

std::uint64_t Rehearsal::allocate(std::uint64_t bytes, bool with_grad) {
  const std::uint64_t id = is_sharded_.size();
  is_sharded_.push_back(phase_ == Phase::optimizer);
  events_.push_back({with_grad ? EventKind::allocate_with_grad : EventKind::allocate, id, bytes});
  return id;
}

void Rehearsal::categorize(std::uint64_t id, Category category) {
  is_sharded_.at(id) = true;
  events_.push_back({EventKind::categorize, id, store::index_of(category)});
}

Forecast Rehearsal::forecast(const Sharding& sharding) const {
  Forecast highest;
  Ledger ledger([&highest](const WindowReport& report) {
    if (store::total(report.memory.at_peak) < store::total(highest.at_peak)) return;
    highest = {report.memory.at_peak, static_cast<Phase>(report.memory.peak_phase)};
  });
  const auto shards = static_cast<std::uint64_t>(sharding.shards);
  Phase phase = Phase::startup;
  std::int64_t gradient_bytes = 0;
  for (Event event : events_) {
    const bool allocates =
        event.kind == EventKind::allocate || event.kind == EventKind::allocate_with_grad;
    const bool is_shard = allocates && is_sharded_[event.subject];
    const bool is_gradient = is_shard && phase == Phase::backward;
    if (is_gradient) gradient_bytes += static_cast<std::int64_t>(event.value);
    if (is_shard) event.value = (event.value + shards - 1) / shards;
    ledger.apply(event);
    if (event.kind == EventKind::phase) {
      phase = static_cast<Phase>(event.value >> kCategoryBits);
      gradient_bytes = 0;
    }
    if (shards > 1 && (event.kind == EventKind::phase || is_gradient)) {
      gather_for(phase, gradient_bytes, sharding, ledger);
    }
  }
  return highest;
}

std::int64_t largest_batch_size(std::int64_t limit_bytes,
                                const std::function<std::int64_t(std::int64_t)>& peak_bytes) {
  struct Trial {
    std::int64_t size;
    std::int64_t bytes;
  };
  const auto reaches_limit_at = [limit_bytes](const Trial& a, const Trial& b) {
    const double slope =
        static_cast<double>(b.bytes - a.bytes) / static_cast<double>(b.size - a.size);
    const double most = 16 * static_cast<double>(b.size);
    const double further = slope > 0 ? static_cast<double>(limit_bytes - b.bytes) / slope : most;
    return static_cast<std::int64_t>(std::clamp(static_cast<double>(b.size) + further, 0.0, most));
  };
  // The peak is the highest of several lines, one for each moment of a step. So a line through two
  // trials on the same side of the limit reaches it at the answer or beyond, and never short of it.
  Trial fits{1, peak_bytes(1)};
  if (fits.bytes > limit_bytes) return 0;
  std::optional<Trial> too_large;
  std::int64_t ceiling = kLargestBatchSize;
  for (std::int64_t guess = 2; fits.size < ceiling;) {
    const std::int64_t size = std::clamp(guess, fits.size + 1, ceiling);
    const Trial trial{size, peak_bytes(size)};
    if (trial.bytes <= limit_bytes) {
      guess = reaches_limit_at(fits, trial);
      fits = trial;
    } else {
      guess = too_large ? reaches_limit_at(*too_large, trial) : size - 1;
      too_large = trial;
      ceiling = size - 1;
    }
  }
  return fits.size;
}

}  // namespace stepscope::analyze
