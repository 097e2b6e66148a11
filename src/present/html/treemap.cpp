#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "base/units.hpp"
#include "present/html/chart.hpp"
#include "present/html/html.hpp"

namespace stepscope::present {
namespace {

// The proportions of `.treemap` in report_style.hpp.
constexpr double kMapWidth = 1000;
constexpr double kMapHeight = 320;

struct Box {
  double x = 0;
  double y = 0;
  double width = 0;
  double height = 0;
};

/// A box for each size, all above zero. Largest first, they are laid in rows along the shorter
/// side, and a row takes more while that makes its boxes squarer (Bruls, Huizing and van Wijk,
/// 2000).
std::vector<Box> squarify(const std::vector<double>& sizes, Box room) {
  std::vector<std::size_t> order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&sizes](std::size_t i) { return sizes[i]; });
  const double scale = room.width * room.height / std::accumulate(sizes.begin(), sizes.end(), 0.0);
  const auto area = [&](std::size_t place) { return sizes[order[place]] * scale; };

  std::vector<Box> boxes(sizes.size());
  for (std::size_t begin = 0; begin < order.size();) {
    const bool is_column = room.width >= room.height;
    const double side = std::max(std::min(room.width, room.height), 1e-9);
    const auto worst_aspect = [&](std::size_t last, double sum) {
      const double depth_squared = sum * sum / (side * side);
      return std::max(area(begin) / depth_squared, depth_squared / area(last));
    };
    double sum = area(begin);
    std::size_t end = begin + 1;
    while (end < order.size() && worst_aspect(end, sum + area(end)) <= worst_aspect(end - 1, sum)) {
      sum += area(end++);
    }
    const double depth = sum / side;
    for (double along = 0; begin < end; ++begin) {
      const double length = area(begin) / depth;
      boxes[order[begin]] = is_column ? Box{room.x, room.y + along, depth, length}
                                      : Box{room.x + along, room.y, length, depth};
      along += length;
    }
    (is_column ? room.x : room.y) += depth;
    (is_column ? room.width : room.height) -= depth;
  }
  return boxes;
}

std::string tile_html(const TileGroup& group, const Tile& tile, const Box& box) {
  const std::string size = format_bytes(tile.bytes);
  // The end of a module's path says the most.
  const auto room = static_cast<std::size_t>(std::max(box.width - 14, 0.0) / 6.8);
  std::string label = tile.label;
  while (display_width(label) > room && label.find('.') != std::string::npos) {
    label.erase(0, label.find('.') + 1);
  }
  const bool has_room = box.width >= 62 && box.height >= 38;
  return fmt::format(
      R"html(<div style="left:{:.2f}%;top:{:.2f}%;width:{:.2f}%;height:{:.2f}%;background:var(--{})")html"
      R"( title="{}, {}: {}">{}</div>)",
      100 * box.x / kMapWidth, 100 * box.y / kMapHeight, 100 * box.width / kMapWidth,
      100 * box.height / kMapHeight, group.color, html::escape(group.name),
      html::escape(tile.label), size,
      has_room ? "<b>" + html::escape(label) + "</b><span>" + size + "</span>" : "");
}

}  // namespace

std::string treemap_html(const std::vector<TileGroup>& groups) {
  std::vector<TileGroup> shown;
  std::vector<std::vector<double>> tile_sizes;
  std::vector<double> group_sizes;
  for (TileGroup group : groups) {
    std::erase_if(group.tiles, [](const Tile& tile) { return tile.bytes <= 0; });
    if (group.tiles.empty()) continue;
    std::vector<double>& sizes = tile_sizes.emplace_back();
    for (const Tile& tile : group.tiles) sizes.push_back(static_cast<double>(tile.bytes));
    group_sizes.push_back(std::accumulate(sizes.begin(), sizes.end(), 0.0));
    shown.push_back(std::move(group));
  }
  if (shown.empty()) return {};
  const std::vector<Box> group_boxes = squarify(group_sizes, {0, 0, kMapWidth, kMapHeight});
  std::string out = R"(<div class="treemap">)";
  for (std::size_t g = 0; g < shown.size(); ++g) {
    const std::vector<Box> boxes = squarify(tile_sizes[g], group_boxes[g]);
    for (std::size_t t = 0; t < boxes.size(); ++t) {
      if (boxes[t].width * boxes[t].height < 1) continue;
      out += tile_html(shown[g], shown[g].tiles[t], boxes[t]);
    }
  }
  return out + "</div>";
}

}  // namespace stepscope::present
