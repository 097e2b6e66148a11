// All that one process recorded in one attempt, except its logged values (see series.hpp).
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/limits.hpp"
#include "store/artifact_note.hpp"
#include "store/blocks.hpp"
#include "store/device_records.hpp"
#include "store/flops_records.hpp"
#include "store/job_records.hpp"
#include "store/layout.hpp"
#include "store/loss_history.hpp"
#include "store/notes.hpp"
#include "store/records.hpp"
#include "store/scan_records.hpp"

namespace stepscope::store {

struct ProcessLog {
  ProcessNote process;  ///< From the file's name alone if the note was lost.
  std::string config_json;
  std::string environment_json;
  std::optional<ModelNote> model;
  std::optional<MemoryNote> memory_source;
  std::optional<EndNote> end;
  std::vector<GapNote> gaps;
  std::vector<CheckpointNote> checkpoints;
  std::map<std::int64_t, ArtifactNote> artifacts;  ///< By id.
  std::map<PhaseId, std::string> named_phases;

  std::vector<Step> steps;  ///< With their amendments added.
  std::vector<Span> spans;
  std::vector<Mark> marks;
  std::vector<Memory> memory;                           ///< Only the last can be provisional.
  std::map<std::size_t, LargestBlocks> largest_blocks;  ///< By index into `memory`.
  std::vector<Sample> samples;
  std::optional<Position> position;  ///< The last one known.

  Figures<Trait> traits;
  LossHistories losses;
  CollectiveLog collectives;
  DeviceLog device;
  FlopsLog flops;
  std::map<std::int64_t, ScannedModules> scanned_modules;  ///< By step.
  std::map<std::int64_t, ScannedMemory> scanned_memory;

  std::int64_t last_seen_ns = 0;  ///< The latest time in any record.
  std::int64_t dropped_records = 0;
  Damage damage;

  /// Takes in later figures, which replace the earlier ones.
  void add_traits(Traits later);
  /// Whether the Memory records are to be trusted, and whether their categories are.
  [[nodiscard]] bool has_memory() const { return memory_source && !memory_source->method.empty(); }
  [[nodiscard]] bool has_categories() const { return traits.or_zero(Trait::hides_categories) == 0; }
  /// How many ranks train on each of its batches.
  [[nodiscard]] std::int64_t ranks_per_batch() const {
    return std::clamp<std::int64_t>(traits.or_zero(Trait::ranks_per_batch), 1, kMaxWorldSize);
  }
  [[nodiscard]] std::string phase_name(PhaseId phase) const;
};

/// Throws Error if the file is unreadable, is not a log, or has a newer format.
/// It reuses the memory of a `spent` log: faulting in fresh pages costs as much as decoding.
ProcessLog read_process_log(const LogFile& file, ProcessLog spent = {});

}  // namespace stepscope::store
