// Time by phase and token counts: of one process, and added up over ranks and attempts.
#pragma once

#include <algorithm>
#include <cmath>

#include "analyze/summary.hpp"
#include "store/process_log.hpp"

namespace stepscope::analyze {

/// `end_ns` is when the attempt ended, or was last seen.
Throughput throughput_of(const store::ProcessLog& log, std::int64_t end_ns);

/// Of steps alone, with no time outside them.
Throughput throughput_of(const store::StepFigures& steps);

/// Of a whole job, over some of its steps.
Throughput throughput_of(const store::JobWindow& window);

/// A rank's own counts stay whole, but its rate per device is shared with the ranks that train on
/// the same batches.
Throughput as_one_of(Throughput rank, std::int64_t ranks_per_batch);

/// Adds counts and time, as for attempts that follow one another.
void accumulate(Throughput& total, const Throughput& part);

/// Turns a sum over ranks into the job's figures: their mean time, and each batch once.
void merge_ranks(Throughput& total, std::int64_t ranks, std::int64_t ranks_per_batch);

/// A total is unknown only while all of its parts are.
inline void add_known(std::optional<std::int64_t>& total, std::optional<std::int64_t> part) {
  if (part) total = wrapping_add(total.value_or(0), *part);
}

/// Rounds, and stays in range whatever a damaged file made of the figure.
inline std::int64_t whole_number(double value) {
  return std::isnan(value) ? 0 : std::llround(std::clamp(value, -9e18, 9e18));
}

inline double to_seconds(std::int64_t ns) { return static_cast<double>(ns) / 1e9; }

/// The job's rate from that of the devices seen. It is exact when those are all of them.
inline std::optional<double> over_job(std::optional<double> per_device, int world_size) {
  return per_device ? std::optional(*per_device * world_size) : std::nullopt;
}

}  // namespace stepscope::analyze
