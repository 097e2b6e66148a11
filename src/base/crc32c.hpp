#pragma once

#include <cstdint>
#include <string_view>

namespace stepscope {

/// CRC-32C (Castagnoli). Pass an earlier result as `crc` to continue it.
std::uint32_t crc32c(std::string_view bytes, std::uint32_t crc = 0);

/// The same without the processor's CRC instruction.
std::uint32_t crc32c_portable(std::string_view bytes, std::uint32_t crc = 0);

}  // namespace stepscope
