// Values that come after a run has ended, such as those of an evaluation after training.
#pragma once

#include <map>
#include <string>

#include "record/attempt.hpp"

namespace stepscope::record {

/// Appends them to the closed log, in a block of their own. False if it could not be written.
bool append_late_values(const store::LogFile& log, std::int64_t step, std::int64_t time_ns,
                        const std::map<std::string, double>& values);

}  // namespace stepscope::record
