#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/units.hpp"
#include "present/html/chart.hpp"
#include "present/html/html.hpp"

namespace stepscope::present {
namespace {

constexpr double kWidth = 520;
constexpr double kHeight = 210;
constexpr double kLeft = 62;
constexpr double kRight = kWidth - 14;
constexpr double kTop = 18;
constexpr double kBottom = kHeight - 22;
constexpr std::size_t kBuckets = 220;
constexpr std::size_t kHoverColumns = 60;
/// Beyond this, the difference of two values could overflow.
constexpr double kLargest = 1e300;

std::string format_in(Unit unit, double value) {
  const double whole = std::clamp(value, -1e18, 1e18);
  if (!std::isfinite(value)) return fmt::format("{}", value);
  if (unit == Unit::seconds) return format_seconds(whole);
  if (unit == Unit::bytes) return format_bytes(std::llround(whole));
  if (unit == Unit::step || (std::abs(value) >= 1000 && std::abs(value) < 1e7)) {
    return format_count(std::llround(whole));
  }
  return fmt::format("{:.4g}", value);
}

/// Ticks are round, so "3.00 s" is "3 s".
std::string tick_label(Unit unit, double value) {
  std::string text = format_in(unit, value);
  const std::size_t space = text.find(' ');
  if (space == std::string::npos || text.find('.') > space) return text;
  const std::size_t last = text.find_last_not_of('0', space - 1);
  const std::size_t end = text[last] == '.' ? last : last + 1;
  return text.erase(end, space - end);
}

/// Maps values to pixels.
struct Axis {
  double low;
  double high;
  double from;
  double to;
  double tick = 1;

  double operator()(double value) const {
    return from + (std::clamp(value, low, high) - low) / (high - low) * (to - from);
  }

  [[nodiscard]] std::vector<double> ticks() const {
    std::vector<double> values;
    const double first = std::ceil(low / tick - 1e-9);
    for (int i = 0; i < 12 && (first + i) * tick <= high + tick * 1e-9; ++i) {
      values.push_back((first + i) * tick + 0.0);
    }
    return values;
  }
};

Axis axis_over(double low, double high, Unit unit, double from, double to) {
  low = std::clamp(low, -kLargest, kLargest);
  high = std::clamp(high, -kLargest, kLargest);
  if (high - low <= std::max(std::abs(high) * 1e-9, 1 / kLargest)) {
    const double margin = unit == Unit::step ? 1 : std::max(std::abs(high) / 10, 1e-9);
    high += low == 0 ? 1 : margin;
    low -= low == 0 ? 0 : margin;
  }
  const double least = (high - low) / 5;
  double tick = std::exp2(std::ceil(std::log2(least)));
  if (unit != Unit::bytes) {
    const double power = std::pow(10, std::floor(std::log10(least)));
    for (const double factor : {10, 5, 2, 1}) {
      if (factor * power >= least) tick = factor * power;
    }
    if (tick < least) tick = 10 * power;
  }
  return {low, high, from, to, unit == Unit::step ? std::max(tick, 1.0) : tick};
}

Axis y_axis(const Chart& chart, const std::vector<double>& totals) {
  double low = chart.from_zero ? 0 : kLargest;
  double high = -kLargest;
  for (const double value : totals) {
    if (!std::isfinite(value)) continue;
    low = std::min(low, value);
    high = std::max(high, std::min(value, chart.ceiling.value_or(value)));
  }
  Axis axis =
      low <= high ? axis_over(low, high, chart.y_unit, kBottom, kTop) : Axis{0, 1, kBottom, kTop};
  axis.low = std::floor(axis.low / axis.tick) * axis.tick;
  axis.high = std::ceil(axis.high / axis.tick) * axis.tick;
  return axis;
}

std::string frame(const Chart& chart, const Axis& x, const Axis& y) {
  std::string out;
  for (const double tick : y.ticks()) {
    out +=
        fmt::format(R"(<path class="grid" d="M{} {:.1f}H{}"/>)"
                    R"(<text x="{}" y="{:.1f}" text-anchor="end">{}</text>)",
                    kLeft, y(tick), kRight, kLeft - 6, y(tick) + 4, tick_label(chart.y_unit, tick));
  }
  if (chart.x_unit == Unit::step) out += fmt::format(R"(<text y="{}">step</text>)", kHeight - 6);
  for (const double tick : x.ticks()) {
    out += fmt::format(R"(<text x="{:.1f}" y="{}" text-anchor="{}">{}</text>)", x(tick),
                       kHeight - 6, x(tick) > kRight - 12 ? "end" : "middle",
                       tick_label(chart.x_unit, chart.x_shown(tick)));
  }
  return out;
}

std::string bands(const Chart& chart, const Axis& x) {
  std::string out;
  for (std::size_t i = 0; i < chart.bands.size(); ++i) {
    const double begin = x(chart.bands[i].x);
    const double end = i + 1 < chart.bands.size() ? x(chart.bands[i + 1].x) : kRight;
    const std::string& label = chart.bands[i].label;
    out += fmt::format(R"(<path class="band" d="M{:.1f} 4V{}"/>)", begin, kBottom);
    if (end - begin < 6.0 * static_cast<double>(display_width(label))) continue;
    out += fmt::format(R"(<text x="{:.1f}" y="12">{}</text>)", begin + 4, html::escape(label));
  }
  return out;
}

std::string line(const Chart& chart, const std::vector<std::size_t>& kept, const Axis& x,
                 const Axis& y) {
  const Layer& layer = chart.layers.front();
  std::string path;
  std::string marks;
  std::optional<double> previous_x;
  for (const std::size_t i : kept) {
    if (!std::isfinite(layer.values[i])) {
      marks +=
          fmt::format(R"(<path class="bad" d="M{:.1f} {}V{}"/>)", x(chart.x[i]), kTop, kBottom);
      previous_x.reset();
      continue;
    }
    // A resumed run goes back to an earlier step. "h0" draws a point that stands alone.
    const bool joins = previous_x && *previous_x <= chart.x[i];
    path += fmt::format("{}{:.1f} {:.1f}{}", joins ? "L" : "M", x(chart.x[i]), y(layer.values[i]),
                        joins ? "" : "h0");
    previous_x = chart.x[i];
  }
  if (path.empty()) return marks;
  return marks + fmt::format(R"html(<path class="line" style="stroke:var(--{})" d="{}"/>)html",
                             layer.color, path);
}

/// Each area reaches down to the axis, and the lower ones are painted over the higher.
std::string stack(const Chart& chart, const std::vector<std::size_t>& kept, const Axis& x,
                  const Axis& y) {
  std::vector<double> heights(kept.size());
  std::string out;
  for (const Layer& layer : chart.layers) {
    std::string path = fmt::format("M{} {}", kLeft, kBottom);
    for (std::size_t k = 0; k < kept.size(); ++k) {
      heights[k] += layer.values[kept[k]];
      // A point holds until the next, and half way where points are steps.
      const double here = x(chart.x[kept[k]]);
      const double next = k + 1 < kept.size() ? x(chart.x[kept[k + 1]]) : kRight;
      const bool is_centred = chart.x_unit == Unit::step && k + 1 < kept.size();
      path += fmt::format("V{:.1f}H{:.1f}", y(heights[k]), is_centred ? (here + next) / 2 : next);
    }
    out.insert(0, fmt::format(R"html(<path style="fill:var(--{})" d="{}V{}z"/>)html", layer.color,
                              path, kBottom));
  }
  return out;
}

/// Invisible columns, each of which tells the figures of the highest point in it.
std::string tooltips(const Chart& chart, const std::vector<double>& totals, const Axis& x) {
  const double width = (kRight - kLeft) / kHoverColumns;
  std::vector<std::optional<std::size_t>> highest(kHoverColumns);
  for (std::size_t i = 0; i < totals.size(); ++i) {
    auto& best = highest[std::min(static_cast<std::size_t>((x(chart.x[i]) - kLeft) / width),
                                  kHoverColumns - 1)];
    if (!best || !(totals[i] <= totals[*best])) best = i;
  }
  std::string out;
  double left = kLeft - width;
  for (const std::optional<std::size_t>& best : highest) {
    left += width;
    if (!best) continue;
    const std::size_t point = *best;
    std::string text = fmt::format("{}{}: {}", chart.x_unit == Unit::step ? "step " : "",
                                   format_in(chart.x_unit, chart.x_shown(chart.x[point])),
                                   format_in(chart.y_unit, totals[point]));
    for (const Layer& layer : chart.layers) {
      if (chart.layers.size() == 1) break;
      text += "\n" + html::escape(layer.name) + " " + format_in(chart.y_unit, layer.values[point]);
    }
    out += fmt::format(
        R"(<rect x="{:.1f}" y="{}" width="{:.1f}" height="{}"><title>{}</title></rect>)", left,
        kTop, width, kBottom - kTop, text);
  }
  return out;
}

}  // namespace

std::vector<std::size_t> thin(std::span<const double> values, std::size_t buckets) {
  if (values.empty()) return {};
  std::vector<std::size_t> kept = {0, values.size() - 1};
  for (std::size_t bucket = 0; bucket < buckets; ++bucket) {
    std::optional<std::size_t> lowest;
    std::optional<std::size_t> highest;
    std::optional<std::size_t> bad;
    for (std::size_t i = bucket * values.size() / buckets;
         i < (bucket + 1) * values.size() / buckets; ++i) {
      if (!std::isfinite(values[i])) {
        bad = bad.value_or(i);
        continue;
      }
      if (!lowest || values[i] < values[*lowest]) lowest = i;
      if (!highest || values[i] >= values[*highest]) highest = i;
    }
    for (const std::optional<std::size_t>& index : {lowest, highest, bad}) {
      if (index) kept.push_back(*index);
    }
  }
  std::ranges::sort(kept);
  kept.erase(std::ranges::unique(kept).begin(), kept.end());
  return kept;
}

std::string chart_svg(const Chart& chart) {
  if (chart.x.empty() || chart.layers.empty()) return {};
  std::vector<double> totals(chart.x.size());
  std::string legend;
  for (const Layer& layer : chart.layers) {
    std::ranges::transform(totals, layer.values, totals.begin(), std::plus());
    legend += html::swatch(layer.color, layer.name);
  }
  const auto [first, last] = std::ranges::minmax(chart.x);
  const Axis x = axis_over(first, last, chart.x_unit, kLeft, kRight);
  const Axis y = y_axis(chart, totals);
  const std::vector<std::size_t> kept = thin(totals, kBuckets);
  const bool stacked = chart.layers.size() > 1;
  return fmt::format(R"(<svg viewBox="0 0 {} {}" role="img">{}{}{}{}</svg>{})", kWidth, kHeight,
                     frame(chart, x, y),
                     stacked ? stack(chart, kept, x, y) : line(chart, kept, x, y), bands(chart, x),
                     tooltips(chart, totals, x),
                     stacked ? R"(<p class="legend">)" + legend + "</p>" : "");
}

Chart with_line(Chart chart, const Line& points) {
  Layer& layer = chart.layers.emplace_back(Layer{"", "accent"});
  for (const auto& [index, point] : points.items()) {
    chart.x.push_back(point.first);
    layer.values.push_back(point.second);
  }
  return chart;
}

std::string overlay_svg(std::span<const Chart> charts) {
  std::vector<double> xs;
  std::vector<double> values;
  for (const Chart& chart : charts) {
    std::ranges::copy(chart.x, std::back_inserter(xs));
    std::ranges::copy(chart.layers.front().values, std::back_inserter(values));
  }
  if (xs.empty()) return {};
  const auto [first, last] = std::ranges::minmax(xs);
  const Axis x = axis_over(first, last, charts.front().x_unit, kLeft, kRight);
  const Axis y = y_axis(charts.front(), values);
  std::string lines;
  std::string legend;
  for (const Chart& chart : charts) {
    const Layer& layer = chart.layers.front();
    const std::string label = layer.name + ": " + format_in(chart.y_unit, layer.values.back());
    lines +=
        fmt::format("<g{}><title>{}</title>{}</g>", chart.x.size() == 1 ? R"( class="dot")" : "",
                    html::escape(label), line(chart, thin(layer.values, kBuckets), x, y));
    legend += html::swatch(layer.color, label);
  }
  return fmt::format(R"(<svg viewBox="0 0 {} {}" role="img">{}{}</svg><p class="legend">{}</p>)",
                     kWidth, kHeight, frame(charts.front(), x, y), lines, legend);
}

}  // namespace stepscope::present
