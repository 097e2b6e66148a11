#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace stepscope::present {

struct Tile {
  std::string label;
  std::int64_t bytes = 0;
};

/// Tiles of one colour, which stay together.
struct TileGroup {
  std::string name;
  std::string color;
  std::vector<Tile> tiles{};
};

/// HTML in which each tile's area is its share of all the bytes.
std::string treemap_html(const std::vector<TileGroup>& groups);

}  // namespace stepscope::present
