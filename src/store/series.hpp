// Reads logged values back, without holding any series but the one asked for.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "stepscope/recorded_run.hpp"
#include "store/layout.hpp"

namespace stepscope::store {

struct Point {
  std::int64_t step = 0;
  std::int64_t time_ns = 0;
  double value = 0;
};

/// Visits every point of one log, in recorded order.
void for_each_point(const LogFile& file,
                    const std::function<void(const std::string& name, const Point&)>& visit);

/// The names in these logs, in order of first use.
std::vector<std::string> read_series_names(const std::vector<LogFile>& files);
/// The names that `rank` logged in any attempt of the run, in order of first use.
std::vector<std::string> read_series_names(const RunFiles& run, int rank);

/// Nothing if `rank` never logged this name.
std::optional<Series> read_series(const RunFiles& run, std::string_view name, int rank);

}  // namespace stepscope::store
