// All that one process recorded in one attempt, except its logged values (see series.hpp).
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "store/blocks.hpp"
#include "store/device_records.hpp"
#include "store/flops_records.hpp"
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
  DeviceLog device;
  FlopsLog flops;
  std::map<std::int64_t, ScannedModules> scanned_modules;  ///< By step.
  std::map<std::int64_t, ScannedMemory> scanned_memory;

  std::int64_t last_seen_ns = 0;  ///< The latest time in any record.
  std::int64_t dropped_records = 0;
  Damage damage;

  /// How many ranks train on each of its batches.
  [[nodiscard]] std::int64_t ranks_per_batch() const {
    return std::max<std::int64_t>(traits.or_zero(Trait::ranks_per_batch), 1);
  }
  [[nodiscard]] std::string phase_name(PhaseId phase) const;
};

/// Throws Error if the file is unreadable, is not a log, or has a newer format.
ProcessLog read_process_log(const LogFile& file);

}  // namespace stepscope::store
