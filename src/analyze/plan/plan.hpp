// What `stepscope plan` predicts.
#pragma once

#include <optional>
#include <string>

#include "steps/vocabulary.hpp"

namespace stepscope::analyze {

struct Forecast {
  steps::BytesByCategory at_peak{};
  Phase peak_phase = Phase::startup;
};

struct Plan {
  std::string setup;  ///< The model and the options, in words.
  std::int64_t parameters = 0;
  std::int64_t trainable_parameters = 0;
  std::int64_t batch_size = 0;
  std::int64_t seq_len = 0;
  std::int64_t shards = 1;
  Forecast forecast;
  std::optional<std::int64_t> limit_bytes;
  std::optional<std::int64_t> max_batch_size;
};

}  // namespace stepscope::analyze
