// Time by phase and token counts: of one process, and added up over ranks and attempts.
#pragma once

#include "analyze/summary.hpp"
#include "store/process_log.hpp"

namespace stepscope::analyze {

/// `end_ns` is when the attempt ended, or was last seen.
Throughput throughput_of(const store::ProcessLog& log, std::int64_t end_ns);

/// Of steps alone, with no time outside them.
Throughput throughput_of(const store::StepFigures& steps);

/// Adds counts and time, as for attempts that follow one another.
void accumulate(Throughput& total, const Throughput& part);

/// Turns time that was accumulated over `ranks` into their mean.
void average_time(Throughput& total, int ranks);

/// A total is unknown only while all of its parts are.
inline void add_known(std::optional<std::int64_t>& total, std::optional<std::int64_t> part) {
  if (part) total = store::wrapping_add(total.value_or(0), *part);
}

inline double to_seconds(std::int64_t ns) { return static_cast<double>(ns) / 1e9; }

}  // namespace stepscope::analyze
