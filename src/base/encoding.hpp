// The scalars of the file format: LEB128 integers, little-endian words and counted strings.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <utility>

namespace stepscope {

/// Adds without overflow, which a damaged or forged file could otherwise cause.
constexpr std::int64_t wrapping_add(std::int64_t a, std::int64_t b) {
  return static_cast<std::int64_t>(static_cast<std::uint64_t>(a) + static_cast<std::uint64_t>(b));
}

constexpr std::int64_t wrapping_subtract(std::int64_t a, std::int64_t b) {
  return static_cast<std::int64_t>(static_cast<std::uint64_t>(a) - static_cast<std::uint64_t>(b));
}

static_assert(std::endian::native == std::endian::little, "words are copied as they lie in memory");

inline constexpr std::size_t kMaxVarintBytes = 10;

inline char* put_varint(char* out, std::uint64_t value) {
  for (; value >= 0x80; value >>= 7) *out++ = static_cast<char>(value | 0x80);
  *out++ = static_cast<char>(value);
  return out;
}

/// Zigzag: small magnitudes of either sign stay short.
constexpr std::uint64_t zigzag(std::int64_t value) {
  return (static_cast<std::uint64_t>(value) << 1) ^ static_cast<std::uint64_t>(value >> 63);
}

inline char* put_int(char* out, std::int64_t value) { return put_varint(out, zigzag(value)); }

inline void append_varint(std::string& out, std::uint64_t value) {
  char bytes[kMaxVarintBytes];
  const char* end = put_varint(bytes, value);
  for (const char* byte = bytes; byte != end; ++byte) out.push_back(*byte);
}

inline void append_int(std::string& out, std::int64_t value) { append_varint(out, zigzag(value)); }

inline void append_text(std::string& out, std::string_view text) {
  append_varint(out, text.size());
  out.append(text);
}

template <class Word>
void append_word(std::string& out, Word word) {
  out.append(reinterpret_cast<const char*>(&word), sizeof word);
}

template <class Word>
Word load_word(const char* bytes) {
  Word word;
  std::memcpy(&word, bytes, sizeof word);
  return word;
}

/// Reads scalars from untrusted bytes. A read past the end gives zero and clears `ok`.
class Cursor {
 public:
  explicit Cursor(std::string_view bytes) : at_(bytes.begin()), end_(bytes.end()) {}

  [[gnu::always_inline]] std::uint64_t varint() {
    std::uint64_t value = 0;
    const char* at = at_;
    // Unrolled, each length has a branch of its own. A field's length seldom changes, so the
    // processor predicts it, and starts on the next field without waiting for this one.
#pragma GCC unroll 10
    for (unsigned shift = 0; shift < 64; shift += 7) {
      if (at == end_) break;
      const auto byte = static_cast<unsigned char>(*at++);
      value |= static_cast<std::uint64_t>(byte & 0x7FU) << shift;
      if (byte < 0x80) {
        at_ = at;
        return value;
      }
    }
    fail();
    return 0;
  }

  [[gnu::always_inline]] std::int64_t integer() {
    const std::uint64_t value = varint();
    return static_cast<std::int64_t>((value >> 1) ^ (0 - (value & 1)));
  }

  /// The length of a list. Each item takes a byte at least, which bounds what a caller reserves.
  std::size_t count() {
    const std::uint64_t value = varint();
    if (value <= rest().size()) return value;
    fail();
    return 0;
  }

  std::string_view text() {
    const std::size_t size = count();
    return {std::exchange(at_, at_ + size), size};
  }

  void fail() {
    ok_ = false;
    at_ = end_;
  }

  [[nodiscard]] std::string_view rest() const { return {at_, end_}; }
  [[nodiscard]] bool ok() const { return ok_; }

 private:
  const char* at_;
  const char* end_;
  bool ok_ = true;
};

}  // namespace stepscope
