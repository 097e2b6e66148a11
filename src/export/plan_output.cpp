#include "export/plan_output.hpp"

#include <fmt/format.h>

#include <vector>

#include "base/json.hpp"
#include "base/units.hpp"
#include "export/table.hpp"
#include "store/records.hpp"

namespace stepscope::present {
namespace {

std::vector<std::string> not_modelled(const Plan& plan) {
  std::vector<std::string> items = {
      "the CUDA context, and the workspaces of cuBLAS, cuDNN and NCCL",
      "the caching allocator's rounding and fragmentation",
      "GPU kernels that keep other tensors than the CPU's do, above all attention with dropout",
      "a brief extra copy of the trainable weights in torch's foreach optimizers",
      "autocast, DDP's gradient buckets, torch.compile and quantization",
      "the attention mask of a padded batch"};
  if (plan.shards > 1) {
    items.emplace_back("FSDP's own buffers: the weights that it gathers are added by formula");
  }
  return items;
}

std::string_view phase_of(const Plan& plan) {
  return store::kPhaseNames[store::id_of(plan.forecast.peak_phase)];
}

}  // namespace

std::string plan_text(const Plan& plan, bool color) {
  const store::BytesByCategory& at_peak = plan.forecast.at_peak;
  const std::int64_t peak = store::total(at_peak);
  std::string text = fmt::format(
      "{}\n{} parameters, {} trainable\n\n", paint(plan.setup, Style::bold, color),
      format_count(plan.parameters),
      plan.parameters == plan.trainable_parameters ? "all"
                                                   : format_count(plan.trainable_parameters));
  Table table("lrrl");
  table.add({{fmt::format("Batch {}×{}", plan.batch_size, plan.seq_len), Style::bold},
             {"at peak", Style::dim},
             {"share", Style::dim}});
  for (std::size_t i = 0; i < at_peak.size(); ++i) {
    const auto bytes = static_cast<double>(at_peak[i]);
    table.add({{"  " + std::string(store::kCategoryNames[i])},
               {format_bytes(at_peak[i])},
               {format_share(bytes, static_cast<double>(peak))},
               {bar(bytes / static_cast<double>(peak)), Style::cyan}});
  }
  text += table.render(color) +
          fmt::format("  peak {}{} in {}\n\n", paint(format_bytes(peak), Style::bold, color),
                      plan.shards > 1 ? " on each shard" : "", phase_of(plan));
  if (plan.limit_bytes && plan.max_batch_size) {
    const std::string limit = format_bytes(*plan.limit_bytes);
    text += *plan.max_batch_size > 0
                ? paint(fmt::format("The largest batch size that fits in {} is {}.", limit,
                                    *plan.max_batch_size),
                        plan.batch_size <= *plan.max_batch_size ? Style::green : Style::red, color)
                : paint("Not even a batch of 1 fits in " + limit + ".", Style::red, color);
    text += "\n\n";
  }
  text += paint("Not modelled for a GPU, so leave room for", Style::bold, color) + "\n";
  for (const std::string& item : not_modelled(plan)) text += "  - " + wrap(item, 4).substr(4);
  return text;
}

std::string plan_json(const Plan& plan) {
  Json at_peak = Json::object();
  for (std::size_t i = 0; i < store::kCategoryNames.size(); ++i) {
    at_peak[store::kCategoryNames[i]] = plan.forecast.at_peak[i];
  }
  const Json json = {
      {"schema", 1},
      {"model",
       {{"parameters", plan.parameters}, {"trainable_parameters", plan.trainable_parameters}}},
      {"batch_size", plan.batch_size},
      {"seq_len", plan.seq_len},
      {"peak_bytes", store::total(plan.forecast.at_peak)},
      {"peak_phase", phase_of(plan)},
      {"at_peak_bytes", at_peak},
      {"limit_bytes", plan.limit_bytes ? Json(*plan.limit_bytes) : Json()},
      {"max_batch_size", plan.max_batch_size ? Json(*plan.max_batch_size) : Json()},
      {"not_modelled", not_modelled(plan)}};
  return dump_json(json, 2) + "\n";
}

}  // namespace stepscope::present
