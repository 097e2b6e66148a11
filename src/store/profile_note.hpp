// What ran in one profiled step: the kernels of a device, or else the operators of the CPU.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace stepscope::store {

enum class KernelClass : std::uint8_t {
  matmul,
  attention,
  elementwise,
  optimizer,
  communication,
  copy,
  other,
};
inline constexpr auto kKernelClassNames = std::to_array<std::string_view>(
    {"matmul", "attention", "elementwise", "optimizer", "communication", "copy", "other"});

struct KernelUse {
  std::string name{};
  std::int64_t calls = 0;
  std::int64_t ns = 0;
};

struct ProfileNote {
  static constexpr std::string_view kKind = "profile";
  std::int64_t step = 0;  ///< 0 for a trace that does not mark its steps.
  bool is_of_device = false;
  std::int64_t span_ns = 0;  ///< From the first start to the last end.
  std::int64_t busy_ns = 0;  ///< The part of that in which anything ran.
  std::int64_t launches = 0;
  /// In the order of KernelClass. Where streams overlap, these sum to more than `busy_ns`.
  std::array<std::int64_t, kKernelClassNames.size()> by_class_ns{};
  std::vector<KernelUse> top{};  ///< The longest in total first.
};

}  // namespace stepscope::store
