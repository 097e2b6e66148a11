#include "export/flops_view.hpp"

#include <fmt/format.h>

#include "base/units.hpp"
#include "export/table.hpp"

namespace stepscope::present {
namespace {

/// "989 TFLOP", "1.50 GFLOP".
std::string format_flops(double flops) {
  constexpr std::array kPrefixes = {"", "k", "M", "G", "T", "P", "E", "Z", "Y"};
  std::size_t prefix = 0;
  for (; flops >= 999.5 && prefix + 1 < kPrefixes.size(); ++prefix) flops /= 1000;
  const int decimals = (flops < 9.995 ? 1 : 0) + (flops < 99.95 ? 1 : 0);
  return fmt::format("{:.{}f} {}FLOP", flops, decimals, kPrefixes[prefix]);
}

}  // namespace

void add_flops(Json& json, const analyze::Summary& summary) {
  const analyze::Flops& flops = summary.flops;
  json["flops"] = {{"total", or_null(flops.total)},
                   {"per_second", or_null(flops.per_second)},
                   {"mfu", or_null(flops.mfu)}};
}

std::string flops_section(const analyze::Summary& summary, bool color) {
  const analyze::Flops& flops = summary.flops;
  if (!flops.total) return {};
  std::string text = paint("Compute", Style::bold, color) + "\n  " + format_flops(*flops.total);
  if (flops.per_second) text += ", " + format_flops(*flops.per_second) + "/s in steps";
  if (flops.mfu && flops.peak) {
    text += fmt::format(", MFU {} of {}/s a device", format_share(*flops.mfu, 1),
                        format_flops(*flops.peak));
  }
  return text + "\n";
}

}  // namespace stepscope::present
