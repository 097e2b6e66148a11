#include "base/units.hpp"
#include "support.hpp"
#include "system/launcher.hpp"
#include "system/memory_limit.hpp"
#include "system/process.hpp"

namespace stepscope::test {
namespace {

/// A machine with 512 GiB, of which 112 are in use.
class Cgroups : public InDirectory {
 protected:
  Cgroups() {
    write_file(directory / "proc/meminfo", "MemTotal:  536870912 kB\nMemAvailable: 419430400 kB\n");
  }

  void join(std::string_view lines) { write_file(directory / "proc/self/cgroup", lines); }
  void set(const std::string& file, std::int64_t gib, const std::string& prefix = "") {
    write_file(directory / "sys/fs/cgroup" / file, prefix + std::to_string(gib * kGiB) + "\n");
  }
  void expect_gib(std::int64_t used, std::int64_t limit) {
    const auto budget = system::MemoryLimit(directory).read().value_or(system::MemoryBudget{});
    EXPECT_EQ(budget.used_bytes, used * kGiB);
    EXPECT_EQ(budget.limit_bytes, limit * kGiB);
  }
};

TEST_F(Cgroups, Version2WithoutItsPageCache) {
  join("0::/job\n");
  set("job/memory.max", 8);
  set("job/memory.current", 7);
  set("job/memory.stat", 1, "active_file 0\ninactive_file ");
  expect_gib(6, 8);
}

TEST_F(Cgroups, ActivePageCacheIsNotInUseEither) {
  join("0::/job\n");
  set("job/memory.max", 64);
  set("job/memory.current", 64);
  set("job/memory.stat", 4, "active_file " + std::to_string(52 * kGiB) + "\ninactive_file ");
  expect_gib(8, 64);
}

TEST_F(Cgroups, Version1BesideVersion2) {
  join("5:cpu:/x\n4:hugetlb,memory:/job\n0::/\n");
  set("memory/job/memory.limit_in_bytes", 8);
  set("memory/job/memory.usage_in_bytes", 7);
  set("memory/job/memory.stat", 1, "inactive_file 0\ntotal_inactive_file ");
  write_file(directory / "sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  expect_gib(6, 8);
}

TEST_F(Cgroups, ALimitOnTheParent) {
  join("0::/pod/job\n");
  write_file(directory / "sys/fs/cgroup/pod/job/memory.max", "max\n");
  set("pod/memory.max", 8);
  set("pod/memory.current", 6);
  expect_gib(6, 8);
}

TEST_F(Cgroups, AContainerThatSeesItsGroupAtTheTop) {
  join("4:memory:/docker/abc\n");
  set("memory/memory.limit_in_bytes", 8);
  set("memory/memory.usage_in_bytes", 6);
  expect_gib(6, 8);
}

TEST_F(Cgroups, NoLimitMeansTheMachine) { expect_gib(112, 512); }

TEST_F(Cgroups, OomKillsAreTheOwnGroupsOrElseTheMachines) {
  write_file(directory / "proc/vmstat", "oom_kill 9\n");
  join("4:memory:/job\n");
  EXPECT_EQ(system::MemoryLimit(directory).oom_kills(), 9);
  write_file(directory / "sys/fs/cgroup/memory/job/memory.oom_control",
             "oom_kill_disable 0\noom_kill 2\n");
  EXPECT_EQ(system::MemoryLimit(directory).oom_kills(), 2);
  join("0::/job\n");
  write_file(directory / "sys/fs/cgroup/job/memory.events", "oom 4\noom_kill 3\n");
  EXPECT_EQ(system::MemoryLimit(directory).oom_kills(), 3);
}

TEST(Process, IsToldFromALaterOneWithItsPid) {
  system::ProcessIdentity self = system::this_process();
  EXPECT_EQ(system::is_alive(self), true);
  ++self.start_ticks;
  EXPECT_EQ(system::is_alive(self), false);
}

TEST(Launcher, TorchrunWinsOverSlurm) {
  const std::array<std::pair<const char*, const char*>, 4> variables = {
      {{"SLURM_PROCID", "1"}, {"SLURM_STEP_NUM_TASKS", "2"}, {"RANK", "11"}, {"WORLD_SIZE", "16"}}};
  for (const auto& [name, value] : variables) ::setenv(name, value, 1);
  EXPECT_EQ(system::placement_from_environment().rank, 11);
  ::unsetenv("RANK");
  EXPECT_EQ(system::placement_from_environment().world_size, 2);
  for (const auto& [name, value] : variables) ::unsetenv(name);
  EXPECT_EQ(system::placement_from_environment().world_size, 1);
}

TEST(Units, RoundIntoTheNextUnit) {
  EXPECT_EQ(format_bytes(1023), "1023 B");
  EXPECT_EQ(format_bytes(1024 * 1024 - 1), "1.00 MiB");
  EXPECT_EQ(format_seconds(0.99996), "1.00 s");
  EXPECT_EQ(format_seconds(59.99), "1m 00s");
  EXPECT_EQ(format_seconds(7620), "2h 07m");
  EXPECT_EQ(format_rate(1234567.8), "1,234,568");
  EXPECT_EQ(printable("é\x1b[2J\xC2\x9B"), "é\\x1b[2J\\x9b");
}

}  // namespace
}  // namespace stepscope::test
