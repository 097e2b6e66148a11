// What a run may hold. Writers refuse more, and readers use the same bounds on damaged files.
// docs/format.md lists them for users.
#pragma once

#include <cstddef>

namespace stepscope::store {

inline constexpr std::size_t kMaxNameBytes = 1024;
inline constexpr std::size_t kMaxSeries = 100'000;
inline constexpr std::size_t kMaxNamedPhases = 1024;
inline constexpr std::size_t kMaxConfigBytes = std::size_t{4} << 20;
inline constexpr int kMaxConfigDepth = 64;
inline constexpr std::size_t kMaxValuesPerRecord = 512;
inline constexpr std::size_t kMaxBlockBytes = std::size_t{16} << 20;
inline constexpr int kMaxWorldSize = 1 << 20;

}  // namespace stepscope::store
