// Reads logged values back, without holding any series but the one asked for.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "stepscope/recorded_run.hpp"

namespace stepscope::store {

/// The names that `rank` logged in any attempt of the run, in order of first use.
std::vector<std::string> read_series_names(const std::filesystem::path& run, int rank);

/// Nothing if `rank` never logged this name.
std::optional<Series> read_series(const std::filesystem::path& run, std::string_view name,
                                  int rank);

}  // namespace stepscope::store
