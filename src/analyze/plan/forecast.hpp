// Peak memory from a rehearsal of training, in which tensors have sizes but no data. The events go
// through the same ledger as a real run's, so the categories mean the same.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "analyze/plan/plan.hpp"
#include "record/sources/memory/event_queue.hpp"

namespace stepscope::analyze {

using memory::Event;
using memory::EventKind;

struct Sharding {
  std::int64_t shards = 1;
  std::int64_t layer_bytes = 0;  ///< The weights of the largest layer,
  std::int64_t rest_bytes = 0;   ///< and those outside all layers.
  std::int64_t trainable_layer_bytes = 0;
  std::int64_t trainable_rest_bytes = 0;
};

class Rehearsal {
 public:
  void enter(Phase phase);
  void end_step();
  /// Returns the new allocation's id.
  std::uint64_t allocate(std::uint64_t bytes, bool with_grad);
  void free(std::uint64_t id) { events_.push_back({EventKind::free, id}); }
  void categorize(std::uint64_t id, Category category);

  /// The highest peak on one of the shards.
  [[nodiscard]] Forecast forecast(const Sharding& sharding) const;

 private:
  std::vector<Event> events_;
  std::vector<bool> is_sharded_{false};  ///< By allocation id, from 1.
  Phase phase_ = Phase::startup;
};

/// The largest batch size whose peak is at most `limit_bytes`, or 0. `peak_bytes` must not fall as
/// the batch grows. It is slow, and is called only a few times where it is nearly linear.
std::int64_t largest_batch_size(std::int64_t limit_bytes,
                                const std::function<std::int64_t(std::int64_t)>& peak_bytes);

}  // namespace stepscope::analyze
