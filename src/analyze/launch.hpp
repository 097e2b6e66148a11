// What `stepscope run` saw from outside: the whole launch's time, and how its command ended.
#pragma once

#include <filesystem>
#include <string>

#include "analyze/summary.hpp"

namespace stepscope::analyze {

/// Such as "the command exited with code 3". Empty if it succeeded.
std::string describe_ending(const store::LaunchNote& launch);

/// The status that this ending alone would mean.
Status status_of(const store::LaunchNote& launch);

void add_launches(Summary& summary, const store::RunFiles& run);

}  // namespace stepscope::analyze
