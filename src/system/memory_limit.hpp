// The host memory that a job may use: the machine's, or less if a cgroup says so.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

namespace stepscope::system {

struct MemoryBudget {
  std::int64_t limit_bytes = 0;
  /// By all that shares the limit, without the page cache that the kernel can take back.
  std::optional<std::int64_t> used_bytes;
};

class MemoryLimit {
 public:
  /// `root` is the directory that holds proc/ and sys/.
  explicit MemoryLimit(std::filesystem::path root = "/");

  /// The tightest limit among the process's cgroup, its ancestors and the machine.
  [[nodiscard]] std::optional<MemoryBudget> read() const;

  /// How many processes the kernel's OOM killer has ended in this cgroup, or else on the machine.
  [[nodiscard]] std::optional<std::int64_t> oom_kills() const;

 private:
  std::filesystem::path root_;
  std::vector<std::filesystem::path> groups_;
  bool is_v1_ = false;
};

}  // namespace stepscope::system
