// Line and stacked-area charts, as inline SVG.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace stepscope::present {

enum class Unit : std::uint8_t { number, step, seconds, bytes };

struct Layer {
  std::string name;
  std::string color;
  std::vector<double> values{};  ///< One for each `x`.
};

/// A labelled stretch of the x axis, from `x` to the next one.
struct Band {
  double x = 0;
  std::string label;
};

struct Chart {
  std::vector<double> x{};
  std::vector<Layer> layers{};  ///< One is drawn as a line, and several as a stack.
  Unit x_unit = Unit::step;
  Unit y_unit = Unit::number;
  bool from_zero = true;
  std::optional<double> ceiling{};  ///< Higher values are cut off.
  std::vector<Band> bands{};
  /// What a tick says, where `x` is only an order.
  std::function<double(double)> x_shown = [](double x_value) { return x_value; };
};

/// Nothing if there is no point.
std::string chart_svg(const Chart& chart);

/// The indices to draw, in order: the ends, and of each of `buckets` equal stretches the lowest,
/// the highest and one that is not finite. So no spike is lost.
std::vector<std::size_t> thin(std::span<const double> values, std::size_t buckets);

}  // namespace stepscope::present
