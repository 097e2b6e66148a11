#include "analyze/communication.hpp"

#include <algorithm>

#include "analyze/throughput.hpp"

namespace stepscope::analyze {

void add_collectives(std::vector<CollectiveUse>& total, const store::ProcessLog& log,
                     double weight) {
  for (const auto& [id, calls] : log.collectives.totals) {
    const auto kind = log.collectives.kinds.find(id);
    if (kind == log.collectives.kinds.end()) continue;
    const store::CollectiveKind& name = kind->second;
    auto use = std::ranges::find_if(total, [&name](const CollectiveUse& known) {
      return known.op == name.op && known.dtype == name.dtype;
    });
    if (use == total.end() && total.size() >= store::kMaxCollectiveKinds) continue;
    if (use == total.end()) use = total.insert(use, {name.op, name.dtype});
    use->calls += weight * static_cast<double>(calls.count);
    use->bytes += weight * static_cast<double>(calls.bytes);
  }
  std::ranges::stable_sort(total, std::greater(), &CollectiveUse::bytes);
}

void add_communication_time(Time& time, const store::ProcessLog& log) {
  store::CommunicationTimes sum;
  for (const store::StepCommunication& step : log.collectives.steps) sum.add(step.times);
  if (const auto ns = sum.get(store::CommunicationField::in_flight_ns)) {
    time.communication_s = to_seconds(*ns);
  }
  if (const auto ns = exposed_ns(sum)) time.exposed_communication_s = to_seconds(*ns);
}

}  // namespace stepscope::analyze
