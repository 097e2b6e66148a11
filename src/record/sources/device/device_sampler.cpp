#include "record/sources/device/device_sampler.hpp"

#include "record/sources/device/nvml.hpp"

namespace stepscope::record {
namespace {

using store::DeviceField;

constexpr std::chrono::seconds kSamplePeriod{1};
constexpr std::chrono::milliseconds kLastSampleTimeout{250};
constexpr const char* kGap = "ranks.device";

store::DeviceSample sample_of(const system::NvmlDevice& device, AttemptClock clock,
                              const memory::DeviceLevels& levels) {
  const std::int64_t reserved = levels.reserved;
  store::DeviceSample sample{clock.now_ns(), device.read()};
  // The driver's figures can be set against torch's only if they are of the same moment.
  if (const std::int64_t allocated = levels.allocated;
      allocated >= 0 && reserved == levels.reserved) {
    sample.figures.add(DeviceField::allocated_bytes, allocated);
    sample.figures.add(DeviceField::reserved_bytes, reserved);
  }
  return sample;
}

}  // namespace

DeviceSampler::DeviceSampler(AttemptClock clock, Journal& journal,
                             const memory::DeviceLevels& levels, const std::string& uuid,
                             const std::string& library)
    : journal_(journal),
      worker_("stepscope-nvml",
              [clock, &journal, &levels, uuid, library](system::Worker::Link& link) {
                try {
                  const system::NvmlDevice device(uuid, library);
                  const auto write_sample = [&] {
                    const store::DeviceSample sample = sample_of(device, clock, levels);
                    return link.use([&] { journal.write(sample); });
                  };
                  for (bool is_last = false; write_sample() && !is_last;) {
                    is_last = !link.rest(kSamplePeriod);
                  }
                } catch (const std::exception& error) {
                  link.use([&] { journal.write_gap(kGap, error.what()); });
                }
              }) {}

void DeviceSampler::finish() {
  if (worker_.stop(kLastSampleTimeout)) return;
  journal_.write_gap(kGap,
                     "NVML had not answered when the run ended, so the last samples are missing");
}

}  // namespace stepscope::record
