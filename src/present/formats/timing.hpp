// Records in the JSON Lines form of fms-hf-tuning's training_logs.jsonl. docs/export.md has the
// keys.
#pragma once

#include <filesystem>
#include <string>

#include "present/formats/formats.hpp"

namespace stepscope::present {

/// Rank 0's losses, a `training_timing` for each process, and a `total_runtime` for each launch.
void write_timing(const steps::RunFiles& run, TextSink& out);

/// Appends the `training_timing` of a process that has ended. Under `stepscope run`, the supervisor
/// is asked to add the `total_runtime`; otherwise rank 0 adds it now. Throws Error if it cannot.
void append_process_timing(const steps::LogFile& file, const std::filesystem::path& timing_log);

void append_launch_timing(const steps::LaunchNote& launch, const std::filesystem::path& timing_log);

}  // namespace stepscope::present
