#pragma once

#include <map>
#include <string>

#include "analyze/summary.hpp"

namespace stepscope::analyze {

/// Each value as JSON text, by its dotted path.
using Settings = std::map<std::string, std::string>;

/// The run's configuration, and its `world_size`.
Settings settings_of(const Summary& summary);

}  // namespace stepscope::analyze
