// Finds the runs below a directory, at any depth, and a run by its name or its id.
#pragma once

#include <filesystem>
#include <span>
#include <vector>

#include "store/layout.hpp"

namespace stepscope::store {

/// Every run at or below `paths`, damaged ones too. The nodes of a job are one run, and a whole
/// copy of a run is another. Hidden folders and Python environments are passed over.
/// Throws Error if a path cannot be read, and NoRun if it does not exist or if there is no run.
std::vector<RunFiles> find_runs(std::span<const std::filesystem::path> paths);

/// The directories of the run that `word` names: NAME below the working directory, or DIR/NAME.
/// A name matches in any case, unless one matches exactly. Empty if there is none.
/// Throws Error if several runs have the name.
std::vector<std::filesystem::path> run_named(const std::filesystem::path& word);

/// What to tell someone who meant one run by `paths`, which hold `count`.
std::string several_runs(std::span<const std::filesystem::path> paths, std::size_t count);

}  // namespace stepscope::store
