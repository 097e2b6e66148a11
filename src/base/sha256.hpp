#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace stepscope {

/// SHA-256, as in FIPS 180-4.
class Sha256 {
 public:
  /// `portable` leaves the processor's SHA instructions unused.
  explicit Sha256(bool portable = false);

  void add(std::string_view bytes);
  /// 64 hexadecimal digits.
  std::string finish() &&;

 private:
  using State = std::array<std::uint32_t, 8>;

  State state_;
  void (*compress_)(State&, std::string_view blocks);
  std::string partial_block_;
  std::uint64_t size_ = 0;
};

}  // namespace stepscope
