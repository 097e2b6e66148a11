#include "base/crc32c.hpp"

#include <array>

#include "base/encoding.hpp"

namespace stepscope {
namespace {

constexpr std::uint32_t kReflectedPolynomial = 0x82F63B78;

/// Table n advances a byte that has n more bytes after it ("slicing by 8").
constexpr auto kTables = [] {
  std::array<std::array<std::uint32_t, 256>, 8> tables{};
  for (std::uint32_t byte = 0; byte < 256; ++byte) {
    std::uint32_t crc = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) * kReflectedPolynomial);
      table[byte] = crc;
    }
  }
  return tables;
}();

#ifdef __x86_64__
constexpr std::size_t kStripeBytes = 512;

/// Table n advances byte n of a CRC's state over a stripe of zeros.
constexpr auto kStripeTables = [] {
  std::array<std::array<std::uint32_t, 256>, 4> tables{};
  for (unsigned bit = 0; bit < 32; ++bit) {
    std::uint32_t state = 1U << bit;
    for (std::size_t i = 0; i < kStripeBytes; ++i) state = (state >> 8) ^ kTables[0][state & 0xFF];
    for (unsigned byte = 0; byte < 256; ++byte) {
      if ((byte >> bit % 8 & 1) != 0) tables[bit / 8][byte] ^= state;
    }
  }
  return tables;
}();

std::uint64_t past_a_stripe(std::uint64_t state) {
  return kStripeTables[0][state & 0xFF] ^ kStripeTables[1][state >> 8 & 0xFF] ^
         kStripeTables[2][state >> 16 & 0xFF] ^ kStripeTables[3][state >> 24];
}

// The instruction takes three cycles, and one can start in each. So three stripes run side by side,
// and since a CRC is linear their states can be joined afterwards.
__attribute__((target("sse4.2"))) std::uint32_t crc32c_sse(std::string_view bytes,
                                                           std::uint32_t crc) {
  std::uint64_t state = ~crc;
  for (; bytes.size() >= 3 * kStripeBytes; bytes.remove_prefix(3 * kStripeBytes)) {
    std::uint64_t second = 0;
    std::uint64_t third = 0;
    for (const char* at = bytes.begin(); at != &bytes[kStripeBytes]; at += 8) {
      state = __builtin_ia32_crc32di(state, load_word<std::uint64_t>(at));
      second = __builtin_ia32_crc32di(second, load_word<std::uint64_t>(at + kStripeBytes));
      third = __builtin_ia32_crc32di(third, load_word<std::uint64_t>(at + 2 * kStripeBytes));
    }
    state = past_a_stripe(past_a_stripe(state) ^ second) ^ third;
  }
  for (; bytes.size() >= 8; bytes.remove_prefix(8)) {
    state = __builtin_ia32_crc32di(state, load_word<std::uint64_t>(bytes.begin()));
  }
  crc = static_cast<std::uint32_t>(state);
  for (const char byte : bytes) crc = __builtin_ia32_crc32qi(crc, static_cast<unsigned char>(byte));
  return ~crc;
}
#endif

}  // namespace

std::uint32_t crc32c_portable(std::string_view bytes, std::uint32_t crc) {
  crc = ~crc;
  for (; bytes.size() >= 8; bytes.remove_prefix(8)) {
    const std::uint64_t word = load_word<std::uint64_t>(bytes.begin()) ^ crc;
    crc = 0;
    for (unsigned i = 0; i < 8; ++i) crc ^= kTables[7 - i][(word >> (8 * i)) & 0xFF];
  }
  for (const char byte : bytes) {
    crc = (crc >> 8) ^ kTables[0][(crc ^ static_cast<unsigned char>(byte)) & 0xFF];
  }
  return ~crc;
}

std::uint32_t crc32c(std::string_view bytes, std::uint32_t crc) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("sse4.2")) return crc32c_sse(bytes, crc);
#endif
  return crc32c_portable(bytes, crc);
}

}  // namespace stepscope
