// What `stepscope plan` prints.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "record/sources/memory/forecast.hpp"

namespace stepscope::present {

struct Plan {
  std::string setup;  ///< The model and the options, in words.
  std::int64_t parameters = 0;
  std::int64_t trainable_parameters = 0;
  std::int64_t batch_size = 0;
  std::int64_t seq_len = 0;
  std::int64_t shards = 1;
  memory::Forecast forecast;
  std::optional<std::int64_t> limit_bytes;
  std::optional<std::int64_t> max_batch_size;
};

std::string plan_text(const Plan& plan, bool color);

/// Its keys are a promise: add to them, and rename none.
std::string plan_json(const Plan& plan);

}  // namespace stepscope::present
