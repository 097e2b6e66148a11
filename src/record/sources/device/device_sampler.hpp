// Samples a device through NVML each second. It has a thread of its own, since a call can hang;
// that thread is then left behind at the end, cut off from the journal.
#pragma once

#include <memory>
#include <string>
#include <thread>

#include "record/clock/clock.hpp"
#include "record/journal.hpp"
#include "record/sources/memory/device_levels.hpp"

namespace stepscope::record {

class DeviceSampler {
 public:
  /// `levels` must never be freed.
  DeviceSampler(AttemptClock clock, Journal& journal, const memory::DeviceLevels& levels,
                std::string uuid, std::string library);
  DeviceSampler(const DeviceSampler&) = delete;
  DeviceSampler& operator=(const DeviceSampler&) = delete;
  /// Waits briefly for a last sample.
  ~DeviceSampler();

 private:
  struct Shared;

  std::shared_ptr<Shared> shared_;
  std::thread thread_;
};

}  // namespace stepscope::record
