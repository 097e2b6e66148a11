#include "record/sources/tokens/batch_counts.hpp"

namespace stepscope::record {
namespace {

/// Calls `use` with the first element of a row, in the grid's element type.
template <class Use>
std::int64_t with_row(const Grid& grid, std::int64_t row, Use use) {
  const std::int64_t first = row * grid.row_stride;
  switch (grid.type) {
    case ElementType::int8:
      return use(static_cast<const std::int8_t*>(grid.data) + first);
    case ElementType::int16:
      return use(static_cast<const std::int16_t*>(grid.data) + first);
    case ElementType::int32:
      return use(static_cast<const std::int32_t*>(grid.data) + first);
    case ElementType::int64:
      break;
  }
  return use(static_cast<const std::int64_t*>(grid.data) + first);
}

std::int64_t element(const Grid& grid, std::int64_t row, std::int64_t column) {
  return with_row(grid, row, [&](const auto* data) { return data[column * grid.column_stride]; });
}

std::int64_t count_in_row(const Grid& grid, std::int64_t row, std::int64_t value,
                          std::int64_t begin, std::int64_t end) {
  return with_row(grid, row, [&](const auto* data) {
    std::int64_t count = 0;
    for (std::int64_t column = begin; column < end; ++column) {
      count += data[column * grid.column_stride] != value ? 1 : 0;
    }
    return count;
  });
}

/// A packed row's padding is the unlabelled run of pad ids that ends it, masked or not. A mask says
/// that an unlabelled end of text is real, so only its position can overrule that.
std::int64_t start_of_padding(const TokenBatch& batch, std::int64_t row) {
  std::int64_t end = batch.positions.columns;
  while (batch.reads_ids() && end > 0 &&
         element(batch.ids, row, end - 1) == batch.conventions.pad_id &&
         element(batch.labels, row, end - 1) == kIgnoredLabel &&
         (!batch.mask || element(batch.positions, row, end - 1) == 0)) {
    --end;
  }
  return end;
}

/// A document begins where the position does not rise. Padding joins the document before it.
/// Returns the pairs.
std::int64_t count_packed_row(const TokenBatch& batch, std::int64_t row, BatchCounts& counts) {
  const Grid& positions = batch.positions;
  const std::int64_t end = start_of_padding(batch, row);
  counts.real += batch.mask ? count_in_row(batch.mask, row, 0, 0, end) : end;
  return with_row(positions, row, [&](const auto* data) {
    const std::int64_t stride = positions.column_stride;
    std::int64_t pairs = 0;
    std::int64_t start = 0;
    for (std::int64_t column = 1; column < end; ++column) {
      if (data[column * stride] > data[(column - 1) * stride]) continue;
      if (batch.mask && count_in_row(batch.mask, row, 0, column - 1, column + 1) < 2) continue;
      ++counts.samples;
      pairs += (column - start) * (column - start);
      start = column;
    }
    return pairs + (positions.columns - start) * (positions.columns - start);
  });
}

std::int64_t pairs_between(const Grid& boundaries) {
  std::int64_t pairs = 0;
  for (std::int64_t column = 1; column < boundaries.columns; ++column) {
    const std::int64_t length = element(boundaries, 0, column) - element(boundaries, 0, column - 1);
    pairs += length * length;
  }
  return pairs;
}

}  // namespace

std::size_t Grid::bytes() const {
  if (rows == 0 || columns == 0) return 0;
  const std::int64_t elements = (rows - 1) * row_stride + (columns - 1) * column_stride + 1;
  return static_cast<std::size_t>(elements) << static_cast<unsigned>(type);
}

BatchCounts count_batch(const TokenBatch& batch) {
  BatchCounts counts{.samples = batch.ids.rows};
  if (batch.positions) {
    std::int64_t pairs = 0;
    for (std::int64_t row = 0; row < batch.ids.rows; ++row)
      pairs += count_packed_row(batch, row, counts);
    counts.document_pairs = pairs;
  } else if (batch.mask) {
    counts.real = count_other_than(batch.mask, 0, 0);
  } else {
    counts.real = batch.ids.rows * batch.ids.columns;
  }
  if (batch.boundaries) counts.document_pairs = pairs_between(batch.boundaries);
  if (batch.labels) {
    const std::int64_t first = batch.conventions.drops_first_label ? 1 : 0;
    counts.supervised = count_other_than(batch.labels, kIgnoredLabel, first);
  }
  return counts;
}

std::int64_t count_other_than(const Grid& grid, std::int64_t value, std::int64_t first_column) {
  std::int64_t count = 0;
  for (std::int64_t row = 0; row < grid.rows; ++row) {
    count += count_in_row(grid, row, value, first_column, grid.columns);
  }
  return count;
}

}  // namespace stepscope::record
