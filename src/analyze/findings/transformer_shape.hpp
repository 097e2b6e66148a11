// A transformer's sizes as a run recorded them, for rough estimates of its activations.
#pragma once

#include <optional>

#include "analyze/summary/summary.hpp"

namespace stepscope::analyze {

struct TransformerShape {
  double layers = 0;
  double hidden = 0;
  double intermediate = 0;  ///< Of all the experts that a token passes through.
  double heads = 0;
  double sequence = 0;  ///< The mean length, with padding.
  double tokens = 0;    ///< Of a micro-batch on one rank, in the step with the peak.
  double element_bytes = 2;
  bool has_adapters = false;

  /// What one layer keeps of one token for backward, with fused attention. On an H200, a Llama
  /// layer's was within 1% of this.
  [[nodiscard]] double activation_bytes() const {
    return (11 * hidden + 4 * intermediate) * element_bytes;
  }
  /// The same with a margin: for dropout and casts, and the float32 inputs that adapters keep.
  [[nodiscard]] double most_activation_bytes() const {
    return activation_bytes() * (has_adapters ? 2.2 : 1.5);
  }
  /// What eager attention adds to it: each score in float32, and again in 16 bits.
  [[nodiscard]] double score_bytes() const { return heads * sequence * 6; }
};

/// Nothing unless the run holds a Hugging Face model configuration, and counted its tokens.
std::optional<TransformerShape> transformer_shape_of(const Summary& summary);

}  // namespace stepscope::analyze
