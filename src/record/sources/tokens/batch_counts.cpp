#include "record/sources/tokens/batch_counts.hpp"

namespace stepscope::record {
namespace {

/// Sums `count_row(row's first element)` over the rows, for the grid's element type.
template <class CountRow>
std::int64_t sum_rows(const Grid& grid, CountRow count_row) {
  const auto sum = [&](const auto* data) {
    std::int64_t count = 0;
    for (std::int64_t row = 0; row < grid.rows; ++row)
      count += count_row(data + row * grid.row_stride);
    return count;
  };
  switch (grid.type) {
    case ElementType::int8:
      return sum(static_cast<const std::int8_t*>(grid.data));
    case ElementType::int16:
      return sum(static_cast<const std::int16_t*>(grid.data));
    case ElementType::int32:
      return sum(static_cast<const std::int32_t*>(grid.data));
    case ElementType::int64:
      break;
  }
  return sum(static_cast<const std::int64_t*>(grid.data));
}

}  // namespace

std::int64_t count_other_than(const Grid& grid, std::int64_t value, std::int64_t first_column) {
  return sum_rows(grid, [&](const auto* row) {
    std::int64_t count = 0;
    for (std::int64_t column = first_column; column < grid.columns; ++column) {
      count += row[column * grid.column_stride] != value ? 1 : 0;
    }
    return count;
  });
}

std::int64_t count_documents(const Grid& position_ids) {
  const std::int64_t stride = position_ids.column_stride;
  return sum_rows(position_ids, [&](const auto* row) {
    std::int64_t count = position_ids.columns > 0 ? 1 : 0;
    for (std::int64_t column = 1; column < position_ids.columns; ++column) {
      count += row[column * stride] <= row[(column - 1) * stride] ? 1 : 0;
    }
    return count;
  });
}

std::int64_t count_document_pairs(const Grid& position_ids) {
  const std::int64_t stride = position_ids.column_stride;
  return sum_rows(position_ids, [&](const auto* row) {
    std::int64_t pairs = 0;
    std::int64_t start = 0;
    for (std::int64_t column = 0; column < position_ids.columns; ++column) {
      if (column > 0 && row[column * stride] <= row[(column - 1) * stride]) start = column;
      pairs += 2 * (column - start) + 1;  // The first n odd numbers sum to n squared.
    }
    return pairs;
  });
}

}  // namespace stepscope::record
