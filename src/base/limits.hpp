// What a run may hold. Writers refuse more, and readers use the same bounds on damaged files.
// docs/format.md lists them for users.
#pragma once

#include <cstddef>

namespace stepscope {

inline constexpr std::size_t kMaxNameBytes = 1024;
inline constexpr std::size_t kMaxSeries = 100'000;
/// One for each series, and one for each combination that fits a writer's 2 MiB of names.
inline constexpr std::size_t kMaxSeriesGroups = std::size_t{1} << 20;
inline constexpr std::size_t kMaxNamedPhases = 1024;
inline constexpr std::size_t kMaxConfigBytes = std::size_t{4} << 20;
inline constexpr int kMaxConfigDepth = 64;
/// As many as a config can hold, at a digit and a comma each.
inline constexpr std::size_t kMaxJsonValues = kMaxConfigBytes / 2;
inline constexpr std::size_t kMaxValuesPerRecord = 512;
inline constexpr std::size_t kMaxBlockBytes = std::size_t{16} << 20;
inline constexpr int kMaxWorldSize = 1 << 20;

}  // namespace stepscope
