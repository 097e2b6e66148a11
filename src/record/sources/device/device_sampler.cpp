#include "record/sources/device/device_sampler.hpp"

#include <mutex>

#include "base/threads.hpp"
#include "record/sources/device/nvml.hpp"

namespace stepscope::record {
namespace {

using store::DeviceField;

constexpr std::chrono::seconds kSamplePeriod{1};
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

struct DeviceSampler::Shared {
  std::mutex mutex;  ///< Never held during a call of NVML.
  Journal* journal = nullptr;
  Wakeup stop;
  std::atomic<bool> is_done{false};

  template <class Use>
  bool with_journal(Use use) {
    const std::scoped_lock lock(mutex);
    if (journal != nullptr) use(*journal);
    return journal != nullptr;
  }

  void run(const system::NvmlDevice& device, AttemptClock clock,
           const memory::DeviceLevels& levels) {
    const auto write_sample = [&] {
      const store::DeviceSample sample = sample_of(device, clock, levels);
      return with_journal([&sample](Journal& to) { to.write(sample); });
    };
    while (write_sample()) {
      if (!stop.wait(kSamplePeriod)) continue;
      write_sample();
      return;
    }
  }
};

DeviceSampler::DeviceSampler(AttemptClock clock, Journal& journal,
                             const memory::DeviceLevels& levels, std::string uuid,
                             std::string library)
    : shared_(std::make_shared<Shared>()) {
  shared_->journal = &journal;
  thread_ = start_thread("stepscope-nvml", [shared = shared_, clock, &levels,
                                            uuid = std::move(uuid), library = std::move(library)] {
    try {
      shared->run(system::NvmlDevice(uuid, library), clock, levels);
    } catch (const std::exception& error) {
      shared->with_journal([&error](Journal& to) { to.write_gap(kGap, error.what()); });
    }
    shared->is_done = true;
  });
}

DeviceSampler::~DeviceSampler() {
  shared_->stop.ring();
  if (wait_briefly([this] { return shared_->is_done.load(); })) {
    thread_.join();
    return;
  }
  const std::scoped_lock lock(shared_->mutex);
  std::exchange(shared_->journal, nullptr)
      ->write_gap(kGap,
                  "NVML had not answered when the run ended, so the last samples are missing");
  thread_.detach();
}

}  // namespace stepscope::record
