// What a new attempt does about the attempts before it: finds their run, and tidies up after them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "store/layout.hpp"

namespace stepscope::record {

/// The run in `directory` that a resume from this step continues, if there is any.
std::optional<std::filesystem::path> run_to_resume(const std::filesystem::path& directory,
                                                   std::int64_t step);

/// Appends what a killed process left in its ring to its log, and deletes the ring, which takes
/// 4 MiB however little it holds. A reader finds the same records before, during and after.
/// Does nothing unless the process is surely gone and the log can take all that the ring says.
void fold_dead_ring(const std::filesystem::path& log);

}  // namespace stepscope::record
