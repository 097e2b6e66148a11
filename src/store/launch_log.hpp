// `stepscope run` leaves one file, launch-<id>.steplog, in each run that its command recorded.
#pragma once

#include <filesystem>
#include <vector>

#include "store/layout.hpp"
#include "store/notes.hpp"

namespace stepscope::store {

/// False if the file could not be written.
bool write_launch(const std::filesystem::path& run, const LaunchNote& launch);

/// Oldest first.
std::vector<LaunchNote> read_launches(const RunFiles& run);

}  // namespace stepscope::store
