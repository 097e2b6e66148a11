// Counts the tokens of a batch that lies in host memory, straight from its tensors' data.
#pragma once

#include <cstdint>

namespace stepscope::record {

enum class ElementType : std::uint8_t { int8, int16, int32, int64 };

/// Rows of integers, with strides in elements. Booleans are int8.
struct Grid {
  const void* data = nullptr;
  ElementType type = ElementType::int64;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 1;
};

/// The elements from `first_column` on that differ from `value`.
std::int64_t count_other_than(const Grid& grid, std::int64_t value, std::int64_t first_column);

/// The documents packed into these rows: each row's first position, and each that does not rise.
std::int64_t count_documents(const Grid& position_ids);

/// The sum of the squared lengths of those documents: how many pairs of tokens attention joins.
std::int64_t count_document_pairs(const Grid& position_ids);

}  // namespace stepscope::record
