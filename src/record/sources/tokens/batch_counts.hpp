// Counts the tokens of a batch that lies in host memory, straight from its tensors' data.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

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

  /// Whether the batch has it.
  explicit operator bool() const { return data != nullptr; }
  /// From its first element to the end of its last.
  [[nodiscard]] std::size_t bytes() const;
};

inline constexpr std::int64_t kIgnoredLabel = -100;

/// How a model reads its batches.
struct Conventions {
  bool drops_first_label = false;  ///< Its loss shifts the labels, so nothing predicts the first.
  std::optional<std::int64_t> pad_id{};
};

/// Rows of tokens. All grids but `boundaries` have the shape of `ids`.
struct TokenBatch {
  Grid ids{};
  Grid mask{};
  Grid labels{};
  Grid positions{};   ///< They tell packed documents apart.
  Grid boundaries{};  ///< One row: where each packed document begins, and the end.
  Conventions conventions{};

  /// Whether `count_batch` looks at the data of `ids`, and not only at their shape.
  [[nodiscard]] bool reads_ids() const {
    return positions && labels && conventions.pad_id.has_value();
  }
};

struct BatchCounts {
  std::int64_t samples = 0;
  std::int64_t real = 0;
  std::optional<std::int64_t> supervised{};
  /// If it is packed: the sum of the documents' squared lengths, which attention's work follows.
  std::optional<std::int64_t> document_pairs{};
};

/// docs/metrics.md has the rules.
BatchCounts count_batch(const TokenBatch& batch);

/// The elements from `first_column` on that differ from `value`.
std::int64_t count_other_than(const Grid& grid, std::int64_t value, std::int64_t first_column);

}  // namespace stepscope::record
