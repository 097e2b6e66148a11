// Durations come from each process's monotonic clock. Only to say which rank stopped first, or for
// how long nothing has moved, must the wall clocks of different hosts be compared.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "store/process_log.hpp"

namespace stepscope::analyze {

/// Sets the logs of one attempt to the wall clock of the first. Ranks complete each step together,
/// so a steady difference between two hosts is their clocks'.
class ClockAligner {
 public:
  void align(store::ProcessLog& log);

 private:
  bool has_reference_ = false;
  std::string host_;
  std::map<std::int64_t, std::int64_t> step_end_wall_ns_;
};

}  // namespace stepscope::analyze
