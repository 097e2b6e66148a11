#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "base/encoding.hpp"

namespace stepscope::store {

/// A row of integers, each known or not, indexed by an enum that ends in `count`.
template <class Field>
class Figures {
 public:
  static constexpr std::size_t kCount = static_cast<std::size_t>(Field::count);
  static_assert(kCount <= 32);

  void add(Field field, std::int64_t value) {
    const auto index = static_cast<std::size_t>(field);
    values_[index] = wrapping_add(values_[index], value);
    known_ |= 1U << index;
  }

  void add(Field field, std::optional<std::int64_t> value) {
    if (value) add(field, *value);
  }

  void add(const Figures& other) {
    for (std::size_t i = 0; i < kCount; ++i)
      values_[i] = wrapping_add(values_[i], other.values_[i]);
    known_ |= other.known_;
  }

  /// Replaces the row. Fields that this release does not know are skipped.
  void read(Cursor& source) {
    Cursor in = source;  // A copy stays in registers.
    values_ = {};
    const std::uint64_t mask = in.varint();
    for (std::uint64_t rest = mask; rest != 0; rest &= rest - 1) {
      const auto index = static_cast<std::size_t>(std::countr_zero(rest));
      const std::int64_t value = in.integer();
      if (index < kCount) values_[index] = value;
    }
    known_ = static_cast<std::uint32_t>(mask & ((std::uint64_t{1} << kCount) - 1));
    source = in;
  }

  [[nodiscard]] std::optional<std::int64_t> get(Field field) const {
    const auto index = static_cast<std::size_t>(field);
    return (known_ >> index & 1U) != 0 ? std::optional(values_[index]) : std::nullopt;
  }

  [[nodiscard]] std::int64_t or_zero(Field field) const {
    return values_[static_cast<std::size_t>(field)];
  }

  template <class Visit>
  void for_each(Visit visit) const {
    for (std::uint32_t rest = known_; rest != 0; rest &= rest - 1) {
      const auto index = static_cast<std::size_t>(std::countr_zero(rest));
      visit(static_cast<Field>(index), values_[index]);
    }
  }

  [[nodiscard]] bool empty() const { return known_ == 0; }
  [[nodiscard]] std::uint32_t known_mask() const { return known_; }
  bool operator==(const Figures&) const = default;

 private:
  std::array<std::int64_t, kCount> values_{};
  std::uint32_t known_ = 0;
};

template <class Field>
void append_figures(std::string& out, const Figures<Field>& figures) {
  char bytes[(Figures<Field>::kCount + 1) * kMaxVarintBytes];
  char* end = put_varint(bytes, figures.known_mask());
  figures.for_each([&end](Field, std::int64_t value) { end = put_int(end, value); });
  out.append(bytes, static_cast<std::size_t>(end - bytes));
}

}  // namespace stepscope::store
