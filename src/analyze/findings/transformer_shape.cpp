#include "analyze/findings/transformer_shape.hpp"

#include <algorithm>
#include <charconv>

namespace stepscope::analyze {

std::optional<TransformerShape> transformer_shape_of(const Summary& summary) {
  const TokenCounts& counts = summary.throughput.counts;
  const std::optional<double> sequence = steps::ratio(counts.slots, counts.samples);
  const std::optional<Peak>& peak = summary.memory.peak;
  if (!sequence || !peak || peak->step_slots <= 0) return std::nullopt;
  const std::map<std::string, std::string> settings = settings_of(summary);
  const auto size = [&settings](std::initializer_list<const char*> names) {
    std::int64_t value = 0;
    for (const std::string prefix : {"model_config.text_config.", "model_config."}) {
      for (const char* name : names) {
        const auto found = settings.find(prefix + name);
        if (value > 0 || found == settings.end()) continue;
        std::from_chars(found->second.data(), found->second.data() + found->second.size(), value);
      }
    }
    return static_cast<double>(value);
  };
  const double hidden = size({"hidden_size", "n_embd", "d_model"});
  const double dense = size({"intermediate_size", "n_inner", "ffn_dim"});
  const double expert = size({"moe_intermediate_size", "intermediate_size"});
  const TransformerShape shape{
      .layers = size({"num_hidden_layers", "n_layer"}),
      .hidden = hidden,
      .intermediate =
          std::max(dense > 0 ? dense : 4 * hidden, expert * size({"num_experts_per_tok"})),
      .heads = size({"num_attention_heads", "n_head"}),
      .sequence = *sequence,
      .tokens = peak->step_slots / peak->micro_batches,
      .element_bytes = summary.devices.processor.precision.ends_with("16") ? 2.0 : 4.0,
      .has_adapters =
          summary.model && summary.model->trainable_parameters < summary.model->parameters / 2};
  if (shape.layers <= 0 || shape.hidden <= 0 || shape.heads <= 0) return std::nullopt;
  return shape;
}

}  // namespace stepscope::analyze
