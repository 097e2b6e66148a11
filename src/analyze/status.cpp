#include "analyze/status.hpp"

#include "system/process.hpp"

namespace stepscope::analyze {
namespace {

// Heartbeats come each second. The rest allows for a network filesystem's delay and clock skew.
constexpr std::int64_t kHeartbeatLifeNs = 90'000'000'000;

}  // namespace

Status status_of(const store::ProcessLog& log, std::int64_t now_wall_ns) {
  if (log.end) return log.end->status;
  const store::ProcessNote& process = log.process;
  const bool fresh =
      wrapping_add(process.wall_ns, log.last_seen_ns) > now_wall_ns - kHeartbeatLifeNs;
  const bool alive =
      system::is_alive({process.pid, process.pid_scope, process.start_ticks}).value_or(fresh);
  return alive ? Status::running : Status::killed;
}

}  // namespace stepscope::analyze
