#include "system/memory_limit.hpp"

#include <algorithm>
#include <array>
#include <string>

namespace stepscope::system {
namespace {

namespace fs = std::filesystem;

struct ControlFiles {
  const char* limit;
  const char* usage;
  /// The page cache. The kernel takes back the active part too before it kills a process. Shared
  /// memory, which it cannot take back, is on neither list.
  std::array<const char*, 2> cache_keys;
};
constexpr ControlFiles kV1 = {
    "memory.limit_in_bytes", "memory.usage_in_bytes", {"total_inactive_file", "total_active_file"}};
constexpr ControlFiles kV2 = {"memory.max", "memory.current", {"inactive_file", "active_file"}};

}  // namespace

MemoryLimit::MemoryLimit(fs::path root) : root_(std::move(root)) {
  // Lines are "id:controllers:path". Where both versions are mounted, memory is v1's if it is
  // named.
  const std::string membership = read_text(root_ / "proc/self/cgroup");
  fs::path group;
  for (const std::string_view line : split(membership, '\n')) {
    const std::vector<std::string_view> fields = split(line, ':');
    if (fields.size() < 3 || is_v1_) continue;
    const std::vector<std::string_view> controllers = split(fields[1], ',');
    is_v1_ = std::ranges::find(controllers, "memory") != controllers.end();
    if (is_v1_ || controllers.empty()) group = line.substr(fields[0].size() + fields[1].size() + 2);
  }
  // A container may see its own group at the mount's top while the path names the host's view.
  // Walking up to the top covers that as well as limits set on a parent.
  const fs::path mount = root_ / (is_v1_ ? "sys/fs/cgroup/memory" : "sys/fs/cgroup");
  for (group = group.relative_path();; group = group.parent_path()) {
    groups_.push_back(mount / group);
    if (group.empty()) break;
  }
}

void MemoryLimit::find_limit() {
  statistics_ = TextFile(root_ / "proc/meminfo");
  is_of_group_ = false;
  limit_bytes_ = keyed_number(statistics_.read(), "MemTotal");
  if (!limit_bytes_) return;
  *limit_bytes_ *= 1024;

  // "No limit" is "max" in v2, which is no number, and nearly 2^63 in v1, which is never tightest.
  const ControlFiles& files = is_v1_ ? kV1 : kV2;
  for (const fs::path& group : groups_) {
    const std::optional<std::int64_t> limit = leading_number(read_text(group / files.limit));
    if (!limit || *limit > *limit_bytes_) continue;
    limit_bytes_ = limit;
    usage_ = TextFile(group / files.usage);
    statistics_ = TextFile(group / "memory.stat");
    is_of_group_ = true;
  }
}

std::optional<MemoryBudget> MemoryLimit::read() {
  constexpr unsigned kReadsBetweenLimits = 30;
  if (reads_++ % kReadsBetweenLimits == 0) find_limit();
  if (!limit_bytes_) return std::nullopt;
  MemoryBudget budget{*limit_bytes_, std::nullopt};
  const std::string_view statistics = statistics_.read();
  if (!is_of_group_) {
    if (const auto available_kib = keyed_number(statistics, "MemAvailable")) {
      budget.used_bytes = *limit_bytes_ - *available_kib * 1024;
    }
  } else if (const auto usage = leading_number(usage_.read())) {
    std::int64_t used = *usage;
    for (const char* key : (is_v1_ ? kV1 : kV2).cache_keys) {
      used -= keyed_number(statistics, key).value_or(0);
    }
    budget.used_bytes = std::max<std::int64_t>(used, 0);
  }
  return budget;
}

std::optional<std::int64_t> MemoryLimit::oom_kills() const {
  for (const fs::path& group : groups_) {
    const std::string events = read_text(group / (is_v1_ ? "memory.oom_control" : "memory.events"));
    if (const std::optional<std::int64_t> kills = keyed_number(events, "oom_kill")) return kills;
  }
  return keyed_number(read_text(root_ / "proc/vmstat"), "oom_kill");
}

}  // namespace stepscope::system
