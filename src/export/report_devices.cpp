#include <fmt/format.h>

#include "analyze/throughput.hpp"
#include "base/units.hpp"
#include "export/devices_text.hpp"
#include "export/report_sections.hpp"

namespace stepscope::present {
namespace {

using html::card;
using store::DeviceField;

std::string sampled_card(const std::vector<store::DeviceSample>& samples, const std::string& title,
                         DeviceField field, Unit unit, double scale = 1) {
  Chart chart{.layers = {{"", "accent"}}, .x_unit = Unit::seconds, .y_unit = unit};
  for (const store::DeviceSample& sample : samples) {
    if (const auto value = sample.figures.get(field)) {
      chart.x.push_back(analyze::to_seconds(sample.time_ns));
      chart.layers[0].values.push_back(static_cast<double>(*value) * scale);
    }
  }
  return chart.x.size() < 2 ? "" : card(title, "", chart_svg(chart));
}

}  // namespace

std::string devices_html(const analyze::Summary& summary,
                         const std::vector<store::DeviceSample>& samples,
                         const std::string& of_rank) {
  std::vector<std::vector<std::string>> rows;
  for (const auto& [rank, use] : summary.devices.ranks) {
    for (std::string& cell : rows.emplace_back(device_row(rank, use))) cell = html::escape(cell);
  }
  if (rows.empty()) return {};
  return card("Devices", holders_phrase(summary),
              html::table("rlrrrrrr", {kDeviceColumns.begin(), kDeviceColumns.end()}, rows)) +
         side_by_side(sampled_card(samples, "Device busy, %" + of_rank,
                                   DeviceField::utilization_percent, Unit::number) +
                      sampled_card(samples, "Device memory in use" + of_rank,
                                   DeviceField::used_bytes, Unit::bytes) +
                      sampled_card(samples, "Power, W" + of_rank, DeviceField::power_mw,
                                   Unit::number, 1e-3) +
                      sampled_card(samples, "Temperature, °C" + of_rank, DeviceField::temperature_c,
                                   Unit::number));
}

}  // namespace stepscope::present
