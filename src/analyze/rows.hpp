// Turns one process's records into the rows that trackers chart: one for each `log` call, one for
// each step, at most one of system figures for each step, and on rank 0 one for each window of the
// whole job. docs/trackers.md lists the names.
//
// The rows and their order depend on the records alone, never on when they were read. That is what
// lets a count of rows serve as a cursor.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "analyze/artifacts.hpp"
#include "analyze/step_memory.hpp"
#include "store/process_log.hpp"

namespace stepscope::analyze {

/// What the names of stepscope's own figures start with.
inline constexpr std::string_view kOwnPrefix = "stepscope/";

struct Point {
  std::string name;
  double value = 0;
};

struct Row {
  int attempt = 0;
  std::int64_t step = 0;
  std::int64_t wall_ns = 0;
  std::vector<Point> points{};

  [[nodiscard]] double time_s() const { return static_cast<double>(wall_ns) / 1e9; }
};

/// What is complete, and waits to be taken.
struct Entries {
  std::deque<Row> rows;
  std::vector<Artifact> artifacts;
};

class RowBuilder {
 public:
  RowBuilder(const store::LogFile& file, Entries& out);

  void add(const store::RawRecord& raw);
  /// There are no more records: gives out what was held back.
  void finish();

  /// The process as far as it was read: its notes and `last_seen_ns`, and none of the lists.
  [[nodiscard]] const store::ProcessLog& log() const { return log_; }

 private:
  /// A step waits here for its tail, its late counts, its memory and the phases that follow it.
  struct HeldStep {
    std::int64_t number = 0;
    std::int64_t time_ns = 0;
    bool skipped = false;
    store::StepFigures figures{};  ///< Empty in the stand-in for the time before the first step.
    std::optional<store::BytesByCategory> memory{};
    std::map<store::PhaseId, std::int64_t> outside_ns{};
  };

  template <class Record, class... Others>
  void add_as(const store::RawRecord& raw);
  void take(const store::Note& note);
  void take(const store::PhaseName& name);
  void take(const store::SeriesGroup& group);
  void take(const store::Values& values);
  void take(const store::Step& step);
  void take(const store::Amendment& amendment);
  void take(const store::Span& span);
  void take(const store::Memory& memory);
  void take(const store::Sample& sample);
  void take(const store::Traits& traits) { log_.add_traits(traits); }
  void take(const store::Processor& processor) { log_.flops.processor = processor; }
  void take(const store::DeviceSample& sample) { device_sample_ = sample; }
  void take(const store::Collectives& collectives);
  void take(const store::JobWindow& window);

  HeldStep* find_held(std::int64_t number);
  void release_all_but(std::size_t count);
  [[nodiscard]] Row row_at(std::int64_t step, std::int64_t time_ns) const;
  [[nodiscard]] Row row_of(const HeldStep& step) const;

  Entries& out_;
  store::ProcessLog log_;
  std::unordered_map<std::uint32_t, std::vector<std::string>> groups_;
  std::deque<HeldStep> held_;
  StepMemory step_memory_;
  std::map<std::int64_t, store::StepCommunication> communication_;  ///< Of steps not yet given out.
  std::map<std::int64_t, store::ArtifactNote> awaiting_digests_;
  std::int64_t latest_step_ = 0;
  std::optional<std::int64_t> sampled_step_;
  std::optional<store::Sample> reported_sample_;
  store::DeviceSample device_sample_;  ///< The latest, until a row has it.
};

}  // namespace stepscope::analyze
