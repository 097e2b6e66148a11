// Memory and system use: of one process, and combined over ranks and attempts.
#pragma once

#include "analyze/summary.hpp"
#include "store/process_log.hpp"

namespace stepscope::analyze {

Memory memory_of(const store::ProcessLog& log);
std::optional<store::BytesByCategory> last_known_memory(const store::ProcessLog& log);
/// Keeps the higher peak and the higher maxima.
void accumulate(Memory& total, const Memory& part);

SystemUse system_use_of(const store::ProcessLog& log);
void accumulate(SystemUse& total, const SystemUse& part);

}  // namespace stepscope::analyze
