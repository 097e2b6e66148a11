// Writes TensorBoard's event files: records that each hold one `Event` protocol buffer.
//
//   record = length (u64) | masked CRC of the length (u32) | event | masked CRC of the event (u32)
#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <string_view>

#include "steps/live/tracker_rows.hpp"

namespace stepscope::present {

/// Where one rank's events go inside a log directory. TensorBoard shows each folder as a run.
std::filesystem::path tensorboard_file(const std::filesystem::path& run, int rank);

/// What a file starts with: its version, and the configuration as text.
std::string tensorboard_opening(double time_s, std::string_view config_json);
std::string tensorboard_scalars(std::span<const steps::TrackerRow> rows);
/// The final status and the summary, as text.
std::string tensorboard_closing(double time_s, std::int64_t step, std::string_view status,
                                std::string_view summary_json);

/// Writes every rank of a run into `log_directory`, over any earlier export of it. Throws Error.
void export_tensorboard(const steps::RunFiles& run, const std::filesystem::path& log_directory);

}  // namespace stepscope::present
