// Samples a device through NVML each second. It has a thread of its own, since a call can hang.
#pragma once

#include <string>

#include "record/clock/clock.hpp"
#include "record/journal.hpp"
#include "record/source.hpp"
#include "record/sources/memory/device_levels.hpp"
#include "system/worker.hpp"

namespace stepscope::record {

class DeviceSampler : public Source {
 public:
  /// `levels` must never be freed.
  DeviceSampler(AttemptClock clock, Journal& journal, const memory::DeviceLevels& levels,
                const std::string& uuid, const std::string& library);

  void finish() override;

 private:
  Journal& journal_;
  system::Worker worker_;
};

}  // namespace stepscope::record
