// What a recorded run was, and what it measured: where a plan for "what if" starts from.
#pragma once

#include <optional>
#include <string>

#include "analyze/plan/gpus.hpp"
#include "analyze/summary/summary.hpp"

namespace stepscope::analyze {

/// A steady step on the mean rank.
struct MeasuredStep {
  double step_s = 0;
  double data_s = 0;       ///< Lost to waiting for data,
  double other_s = 0;      ///< and to whatever else is not rehearsed.
  double optimizer_s = 0;  ///< On a CPU.
  std::optional<double> busy_s{};
};

struct Baseline {
  std::string run_id;
  std::string config_json;
  std::string device;  ///< Empty for a CPU.
  std::string precision;
  int world_size = 1;
  bool is_sharded = false;
  bool recomputes = false;
  bool has_eager_attention = false;
  bool tiles_loss = false;  ///< As TRL does, which never holds all the logits.
  std::int64_t parameters = 0;
  std::int64_t trainable_parameters = 0;
  std::int64_t batch_size = 0;
  std::int64_t accumulation = 1;
  std::int64_t seq_len = 0;                ///< In the step with the peak.
  double fill = 1;                         ///< A steady step's tokens, as a share of that step's.
  std::optional<std::int64_t> peak_bytes;  ///< Nothing if it did not finish a step.
  std::optional<std::int64_t> reserved_bytes;
  std::optional<MeasuredStep> step;  ///< Nothing without steady steps, or on a shared device.
};

/// Throws Error for a run that no rehearsal describes.
Baseline baseline_of(const Summary& summary);

}  // namespace stepscope::analyze
