// The figures of a run. Every output is a view of this; docs/metrics.md defines each one.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "analyze/artifacts.hpp"
#include "store/notes.hpp"
#include "store/records.hpp"

namespace stepscope::analyze {

struct PhaseTime {
  std::string name;
  double seconds = 0;
  bool inside_steps = false;
};

struct Time {
  double wall_s = 0;
  std::vector<PhaseTime> phases;  ///< Built-in phases first, then the user's. They sum to `wall_s`.

  [[nodiscard]] double in_steps_s() const;
};

/// Work done, and the time that it took.
struct Throughput {
  Time time;
  TokenCounts counts;
  double device_seconds = 0;  ///< Time inside steps, summed over ranks.

  [[nodiscard]] std::optional<double> samples_per_second() const;
  [[nodiscard]] std::optional<double> tokens_per_second() const;
  [[nodiscard]] std::optional<double> tokens_per_second_per_device() const;
  [[nodiscard]] std::optional<double> end_to_end_tokens_per_second() const;
};

struct LargeBlock {
  std::int64_t bytes = 0;
  Category category = Category::other;
  std::string birth_phase;
};

struct Peak {
  std::int64_t bytes = 0;
  std::int64_t step = 0;
  std::string phase{};
  int rank = 0;
  store::BytesByCategory by_category{};
  std::vector<LargeBlock> largest{};
};

struct Memory {
  std::optional<store::MemoryNote> source;
  std::optional<Peak> peak;
  store::BytesByCategory max{};                  ///< Meaningful only with a `peak`.
  std::optional<std::int64_t> after_init_bytes;  ///< When the first step began.
  std::optional<std::int64_t> process_bytes;
  std::optional<std::int64_t> limit_bytes;
};

/// What the process used while it was recorded.
struct SystemUse {
  std::optional<double> cpu_s;
  std::optional<std::int64_t> read_bytes;
  std::optional<std::int64_t> written_bytes;
  std::optional<store::Sample> fullest;  ///< The sample nearest to the host's memory limit.
};

/// Where an attempt that did not finish was last seen.
struct Whereabouts {
  int rank = 0;
  std::int64_t step = 0;
  std::string phase;
  std::int64_t micro_batch = 0;
  std::vector<std::int64_t> batch_shape;
  std::optional<store::BytesByCategory> memory;  ///< The last known.
};

struct AttemptSummary {
  int number = 0;
  Status status = Status::finished;
  std::string reason;
  bool oom_killed = false;  ///< Known only under `stepscope run`.
  std::int64_t start_wall_ns = 0;
  std::optional<std::int64_t> first_step;
  std::optional<std::int64_t> last_step;
  Throughput throughput;
  std::optional<Whereabouts> ended_in;
};

struct RankSummary {
  int rank = 0;
  std::string host;
  Throughput throughput;
  Memory memory;
};

struct StepCounts {
  std::int64_t count = 0;
  std::int64_t redone = 0;
  std::int64_t skipped = 0;
  std::optional<double> median_s;
};

struct Summary {
  std::string run_id;
  Status status = Status::finished;
  int world_size = 1;
  std::vector<AttemptSummary> attempts;
  std::vector<RankSummary> ranks;
  StepCounts steps;
  Throughput throughput;
  std::optional<store::ModelNote> model;
  Memory memory;
  SystemUse system;
  std::vector<Artifact> artifacts;
  std::string config_json;
  std::string environment_json;
  std::vector<std::string> command;
  std::vector<std::string> launch_command;
  std::optional<double> launch_s;
  std::vector<store::GapNote> gaps;
};

/// Reads a run's own directory, one file at a time. Throws Error if it cannot be read.
Summary summarize(const std::filesystem::path& run);

}  // namespace stepscope::analyze
