#include <fmt/format.h>

#include <cmath>

#include "present/formats/formats.hpp"

namespace stepscope::present {

Json number_json(double value) {
  if (std::isfinite(value)) return value;
  if (std::isnan(value)) return "NaN";
  return value > 0 ? "Infinity" : "-Infinity";
}

std::string json_lines(std::span<const steps::TrackerRow> rows) {
  std::string lines;
  for (const steps::TrackerRow& row : rows) {
    Json metrics = Json::object();
    for (const auto& [name, value] : row.points) metrics[name] = number_json(value);
    lines += dump_json({{"type", "metrics"},
                        {"attempt", row.attempt},
                        {"step", row.step},
                        {"time_s", row.time_s()},
                        {"metrics", std::move(metrics)}});
    lines += '\n';
  }
  return lines;
}

std::string text_lines(std::span<const steps::TrackerRow> rows, std::string_view prefix) {
  std::string lines;
  for (const steps::TrackerRow& row : rows) {
    lines += fmt::format("{}step {}", prefix, row.step);
    for (const auto& [name, value] : row.points) {
      lines += fmt::format("  {}={:.6g}", printable(name), value);
    }
    lines += '\n';
  }
  return lines;
}

}  // namespace stepscope::present
