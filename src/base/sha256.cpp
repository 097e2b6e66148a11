#include "base/sha256.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#endif

#include "base/encoding.hpp"

namespace stepscope {
namespace {

using State = std::array<std::uint32_t, 8>;

constexpr std::size_t kBlockBytes = 64;

/// The standard's constants: the first 32 bits of the fractions of the first primes' roots.
template <std::size_t kCount>
std::array<std::uint32_t, kCount> fractions_of_roots(double degree) {
  std::array<std::uint32_t, kCount> fractions{};
  for (std::size_t number = 2, found = 0; found < kCount; ++number) {
    std::size_t divisor = 2;
    while (number % divisor != 0) ++divisor;
    if (divisor < number) continue;
    const double root = std::pow(static_cast<double>(number), 1 / degree);
    fractions[found++] = static_cast<std::uint32_t>(std::ldexp(root - std::floor(root), 32));
  }
  return fractions;
}

const std::array<std::uint32_t, 64>& round_constants() {
  static const auto constants = fractions_of_roots<64>(3);
  return constants;
}

void compress_portable(State& state, std::string_view blocks) {
  using std::rotr;
  const auto& constants = round_constants();
  for (; !blocks.empty(); blocks.remove_prefix(kBlockBytes)) {
    std::array<std::uint32_t, 64> words{};
    for (std::size_t i = 0; i < 16; ++i) {
      words[i] = __builtin_bswap32(load_word<std::uint32_t>(&blocks[4 * i]));
    }
    for (std::size_t i = 16; i < words.size(); ++i) {
      const std::uint32_t x = words[i - 15];
      const std::uint32_t y = words[i - 2];
      words[i] = words[i - 16] + (rotr(x, 7) ^ rotr(x, 18) ^ (x >> 3)) + words[i - 7] +
                 (rotr(y, 17) ^ rotr(y, 19) ^ (y >> 10));
    }
    State next = state;
    for (std::size_t i = 0; i < words.size(); ++i) {
      const auto [a, b, c, d, e, f, g, h] = next;
      const std::uint32_t first = h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) +
                                  ((e & f) ^ (~e & g)) + constants[i] + words[i];
      const std::uint32_t second =
          (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
      next = {first + second, a, b, c, d + first, e, f, g};
    }
    for (std::size_t i = 0; i < state.size(); ++i) state[i] += next[i];
  }
}

#ifdef __x86_64__
bool has_sha_instructions() {
  unsigned a = 0, b = 0, c = 0, d = 0;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) != 0 && (b & bit_SHA) != 0;
}

// The instructions hold the state as (a, b, e, f) and (c, d, g, h), highest lane first.
__attribute__((target("sha,ssse3"))) void compress_x86(State& state, std::string_view blocks) {
  const auto load = [](const void* at) { return _mm_loadu_si128(static_cast<const __m128i*>(at)); };
  const auto& constants = round_constants();
  const __m128i byte_swap = _mm_set_epi64x(0x0c0d0e0f08090a0b, 0x0405060700010203);
  State lanes = {state[5], state[4], state[1], state[0], state[7], state[6], state[3], state[2]};
  __m128i abef = load(lanes.data());
  __m128i cdgh = load(&lanes[4]);
  for (; !blocks.empty(); blocks.remove_prefix(kBlockBytes)) {
    const __m128i abef_before = abef;
    const __m128i cdgh_before = cdgh;
    __m128i words[4];
#pragma GCC unroll 16
    for (std::size_t i = 0; i < 16; ++i) {
      __m128i& next = words[i % 4];
      if (i < 4) {
        next = _mm_shuffle_epi8(load(&blocks[16 * i]), byte_swap);
      } else {
        const __m128i last = words[(i + 3) % 4];
        next = _mm_sha256msg2_epu32(_mm_add_epi32(_mm_sha256msg1_epu32(next, words[(i + 1) % 4]),
                                                  _mm_alignr_epi8(last, words[(i + 2) % 4], 4)),
                                    last);
      }
      const __m128i input = _mm_add_epi32(next, load(&constants[4 * i]));
      cdgh = _mm_sha256rnds2_epu32(cdgh, abef, input);
      abef = _mm_sha256rnds2_epu32(abef, cdgh, _mm_shuffle_epi32(input, 0x0E));
    }
    abef = _mm_add_epi32(abef, abef_before);
    cdgh = _mm_add_epi32(cdgh, cdgh_before);
  }
  std::memcpy(lanes.data(), &abef, sizeof abef);
  std::memcpy(&lanes[4], &cdgh, sizeof cdgh);
  state = {lanes[3], lanes[2], lanes[7], lanes[6], lanes[1], lanes[0], lanes[5], lanes[4]};
}
#endif

}  // namespace

Sha256::Sha256([[maybe_unused]] bool portable)
    : state_(fractions_of_roots<8>(2)), compress_(compress_portable) {
#ifdef __x86_64__
  if (!portable && has_sha_instructions()) compress_ = compress_x86;
#endif
}

void Sha256::add(std::string_view bytes) {
  size_ += bytes.size();
  if (!partial_block_.empty()) {
    const std::size_t taken = std::min(bytes.size(), kBlockBytes - partial_block_.size());
    partial_block_ += bytes.substr(0, taken);
    bytes.remove_prefix(taken);
    if (partial_block_.size() < kBlockBytes) return;
    compress_(state_, partial_block_);
  }
  const std::size_t whole = bytes.size() - bytes.size() % kBlockBytes;
  compress_(state_, bytes.substr(0, whole));
  partial_block_ = bytes.substr(whole);
}

std::string Sha256::finish() && {
  std::string padding = "\x80";
  padding.resize(1 + (2 * kBlockBytes - 9 - partial_block_.size()) % kBlockBytes);
  append_word(padding, __builtin_bswap64(size_ * 8));
  add(padding);
  std::string digits;
  for (const std::uint32_t word : state_) {
    for (int shift = 28; shift >= 0; shift -= 4) digits += "0123456789abcdef"[word >> shift & 0xF];
  }
  return digits;
}

}  // namespace stepscope
