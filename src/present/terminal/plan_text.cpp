#include <fmt/format.h>

#include "present/terminal/sections.hpp"

namespace stepscope::present {

std::string plan_text(const analyze::Plan& plan, bool color) {
  const steps::BytesByCategory& at_peak = plan.forecast.at_peak;
  const std::int64_t peak = steps::total(at_peak);
  std::string text = fmt::format("{}\n{}\n\n", paint(plan.setup, Style::bold, color),
                                 parameters_phrase(plan.parameters, plan.trainable_parameters));
  Table table("lrrl",
              {fmt::format("Batch {}×{}", plan.batch_size, plan.seq_len), "at peak", "share"});
  for (std::size_t i = 0; i < at_peak.size(); ++i) {
    const auto bytes = static_cast<double>(at_peak[i]);
    table.add({{"  " + std::string(steps::kCategoryNames[i])},
               {format_bytes(at_peak[i])},
               {format_share(bytes, static_cast<double>(peak))},
               {bar(bytes / static_cast<double>(peak)), Style::cyan}});
  }
  text += table.render(color) +
          fmt::format("  peak {}{} in {}\n\n", paint(format_bytes(peak), Style::bold, color),
                      plan.shards > 1 ? " on each shard" : "",
                      steps::kPhaseNames[steps::id_of(plan.forecast.peak_phase)]);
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
  for (const std::string& item : not_modelled(plan.shards))
    text += "  - " + wrap(item, 4).substr(4);
  return text;
}

}  // namespace stepscope::present
