#include "export/rows_text.hpp"

#include <fmt/format.h>

#include <cmath>

#include "base/json.hpp"
#include "base/units.hpp"

namespace stepscope::present {
namespace {

Json value_json(double value) {
  if (std::isfinite(value)) return value;
  if (std::isnan(value)) return "NaN";
  return value > 0 ? "Infinity" : "-Infinity";
}

}  // namespace

std::string json_lines(std::span<const analyze::Row> rows) {
  std::string lines;
  for (const analyze::Row& row : rows) {
    Json metrics = Json::object();
    for (const analyze::Point& point : row.points) metrics[point.name] = value_json(point.value);
    lines += dump_json({{"type", "metrics"},
                        {"attempt", row.attempt},
                        {"step", row.step},
                        {"time_s", row.time_s()},
                        {"metrics", std::move(metrics)}});
    lines += '\n';
  }
  return lines;
}

std::string text_lines(std::span<const analyze::Row> rows, std::string_view prefix) {
  std::string lines;
  for (const analyze::Row& row : rows) {
    lines += fmt::format("{}step {}", prefix, row.step);
    for (const analyze::Point& point : row.points) {
      lines += fmt::format("  {}={:.6g}", printable(point.name), point.value);
    }
    lines += '\n';
  }
  return lines;
}

}  // namespace stepscope::present
