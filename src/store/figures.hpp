#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

namespace stepscope::store {

/// Adds without overflow, which a damaged or forged file could otherwise cause.
constexpr std::int64_t wrapping_add(std::int64_t a, std::int64_t b) {
  return static_cast<std::int64_t>(static_cast<std::uint64_t>(a) + static_cast<std::uint64_t>(b));
}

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
    other.for_each([this](Field field, std::int64_t value) { add(field, value); });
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
    for (std::size_t index = 0; index < kCount; ++index) {
      if ((known_ >> index & 1U) != 0) visit(static_cast<Field>(index), values_[index]);
    }
  }

  [[nodiscard]] bool empty() const { return known_ == 0; }
  [[nodiscard]] std::uint32_t known_mask() const { return known_; }
  bool operator==(const Figures&) const = default;

 private:
  std::array<std::int64_t, kCount> values_{};
  std::uint32_t known_ = 0;
};

}  // namespace stepscope::store
