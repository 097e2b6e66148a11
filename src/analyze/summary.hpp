// The figures of a run. Every output is a view of this; docs/metrics.md defines each one.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "analyze/artifacts.hpp"
#include "analyze/devices.hpp"
#include "analyze/flops.hpp"
#include "store/layout.hpp"
#include "store/loss_history.hpp"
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
  std::optional<double> communication_s{};  ///< In steps, with a collective under way.
  std::optional<double> exposed_communication_s{};

  [[nodiscard]] double in_steps_s() const;
  [[nodiscard]] double of(std::string_view phase) const;
};

/// Work done, and the time that it took.
struct Throughput {
  Time time;
  TokenCounts counts;
  double device_seconds = 0;  ///< Time inside steps, summed over ranks.

  [[nodiscard]] std::optional<double> samples_per_second() const;
  [[nodiscard]] std::optional<double> samples_per_second_per_device() const;
  [[nodiscard]] std::optional<double> tokens_per_second() const;
  [[nodiscard]] std::optional<double> tokens_per_second_per_device() const;
  [[nodiscard]] std::optional<double> end_to_end_tokens_per_second() const;
};

/// The calls of one operation and dtype, in steps.
struct CollectiveUse {
  std::string op;
  std::string dtype;  ///< Empty for a barrier.
  double calls = 0;
  double bytes = 0;
};

struct LargeBlock {
  std::int64_t bytes = 0;
  Category category = Category::other;
  std::string birth_phase;
  std::string module{};  ///< These three are empty where they are not known.
  std::vector<std::int64_t> shape{};
  std::string dtype{};
};

struct Peak {
  std::int64_t bytes = 0;
  std::int64_t step = 0;
  std::string phase{};
  int rank = 0;
  store::BytesByCategory by_category{};
  std::vector<LargeBlock> largest{};
  std::optional<std::int64_t> scanned_step{};  ///< The scan that named the largest blocks.
  double step_slots = 0;                       ///< Of the peak's step on its rank; 0 if not known.
  double micro_batches = 1;
};

/// A module's own share of a scanned step, without its children's.
struct ModuleUse {
  std::string name;  ///< Empty for what belongs to no module.
  double forward_s = 0;
  double backward_s = 0;
  store::BytesByCategory at_peak{};
};

struct CurvePoint {
  double time_s = 0;
  std::string phase;
  store::BytesByCategory bytes{};
};

struct Scan {
  std::int64_t step = 0;
  int rank = 0;
  std::optional<std::int64_t> peak_bytes{};
  std::vector<ModuleUse> modules{};
  std::vector<CurvePoint> curve{};
};

struct Memory {
  std::optional<store::MemoryNote> source;
  std::optional<Peak> peak;
  store::BytesByCategory max{};                  ///< Meaningful only with a `peak`.
  bool has_categories = true;                    ///< Else all bytes are under `other`.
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
  store::Sample last_sample{};
};

/// A job in which no rank moved for long.
struct Hang {
  Whereabouts at;  ///< Of the rank that the others wait for.
  Status status = Status::running;
  double still_s = 0;
  bool is_silent = false;  ///< Its heartbeat stopped too.
  int ranks_stopped = 0;
  int ranks_waiting = 0;
  std::optional<Whereabouts> others_at{};
};

/// How a rank stands in its latest attempt.
struct RankState {
  Status status = Status::finished;
  std::string reason;
  Whereabouts at;
  bool has_position = false;
  double since_wall_s = 0;  ///< When it last changed phase.
  double last_seen_wall_s = 0;
  std::int64_t last_step = 0;
  std::optional<double> recent_step_s;
  std::optional<double> recent_tokens_per_second;
  std::optional<double> loss;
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
  Status cause_status = Status::finished;  ///< Of the rank in `ended_in`.
  std::optional<Hang> hang;
};

/// Seconds in each phase inside steps.
using StepPhases = std::array<double, store::kStepPhaseCount>;

/// A step as the whole job saw it. It is steady if it is past warm-up and was not scanned.
struct JobStep {
  std::int64_t number = 0;
  int attempt = 0;
  int ranks = 0;  ///< That recorded it. Time and counts are sums over them.
  bool skipped = false;
  bool is_steady = true;
  StepPhases total_s{};
  double samples = 0;
  double slots = 0;
  double real_tokens = 0;
  store::BytesByCategory at_peak{};  ///< Of the fullest rank.
  int timed_ranks = 0;               ///< Whose exposed communication is known.
  double exposed_s = 0;              ///< Their sum.
  /// The rank that waited least is the one that the others waited for, and what it did wait is the
  /// cost of moving the data.
  double least_exposed_s = 0;
  int awaited_rank = 0;

  /// Means over ranks.
  [[nodiscard]] double seconds() const;
  [[nodiscard]] double phase_s(store::PhaseId phase) const { return total_s[phase] / ranks; }
};

struct SteadySteps {
  std::int64_t count = 0;
  StepPhases total_s{};
  std::optional<StepPhases> exposed_s{};  ///< The part of that spent waiting on collectives.
};

struct MemoryGrowth {
  std::optional<Category> category{};  ///< Nothing if it is the process that grows, not tensors.
  std::int64_t first_step = 0;
  std::int64_t last_step = 0;
  double bytes_per_step = 0;
  std::optional<double> room_bytes{};
};

struct RankSummary {
  int rank = 0;
  std::string host;
  Throughput throughput;
  Memory memory;
  std::vector<CollectiveUse> collectives;
  int attempt = 0;  ///< Its latest.
  SteadySteps steady;
  std::optional<MemoryGrowth> growth;
  RankState state;
};

struct BadLoss {
  int rank = 0;
  store::LossHistory history;
};

struct Finding {
  std::string kind{};
  std::string message{};  ///< The evidence and the cost.
  std::string next_step{};
  std::optional<int> rank{};
  std::optional<double> cost_s{};
  std::optional<std::int64_t> cost_bytes{};
  double weight = 0;  ///< Orders findings: the share of the run's time or memory that is at stake.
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
  std::vector<int> missing_ranks;          ///< Those with no log of the last attempt.
  std::vector<CollectiveUse> collectives;  ///< Means over ranks.
  StepCounts steps;
  Throughput throughput;
  std::optional<store::ModelNote> model;
  Memory memory;
  SystemUse system;
  Devices devices;
  Flops flops;
  std::vector<Artifact> artifacts;
  std::string config_json;
  std::string environment_json;
  std::vector<std::string> command;
  std::vector<std::string> launch_command;
  std::optional<double> launch_s;
  std::vector<store::GapNote> gaps;
  std::vector<JobStep> timeline;  ///< Every completed step, in recorded order.
  std::vector<Scan> scans;        ///< Of the fullest process that has any.
  store::Figures<store::Trait> traits;
  std::optional<BadLoss> bad_loss;
  std::vector<Finding> findings;
};

/// Reads a run, one file at a time. Throws Error if it cannot be read.
Summary summarize(const store::RunFiles& run);

}  // namespace stepscope::analyze
