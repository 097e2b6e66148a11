// The GPUs that `plan` can rehearse for. docs/plan.md lists them.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace stepscope::analyze {

struct Gpu {
  std::string_view name;  ///< One that steps::peak_rate_of knows.
  double memory_gib = 0;  ///< As torch reports it, which is less than the label says.
  double gigabytes_per_second = 0;
  int capability = 0;  ///< 90 for compute capability 9.0.
  /// The other words that its driver or its users add to the name.
  std::string_view other_words{};

  [[nodiscard]] std::int64_t memory_bytes() const {
    return static_cast<std::int64_t>(memory_gib * (1 << 30));
  }
};

/// What a process holds on a GPU outside torch's allocator. An H200 had 690 MiB.
inline constexpr std::int64_t kContextBytes = std::int64_t{700} << 20;

/// By its name in any case and spacing. A name that fits several gives the most common of them.
std::optional<Gpu> find_gpu(std::string_view typed);

/// The same, but throws Error with the nearest names.
Gpu gpu_named(std::string_view typed);

}  // namespace stepscope::analyze
