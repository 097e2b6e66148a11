// The records of an accelerator, and of what FLOPs and MFU need.
#pragma once

#include "store/records/step.hpp"

namespace stepscope::store {

constexpr StepField device_time_field(PhaseId phase) {
  return static_cast<StepField>(static_cast<PhaseId>(StepField::device_data_ns) + phase);
}

/// The accelerator that a process trains on, as torch describes it.
struct Device {
  static constexpr auto kType = RecordType::device;
  std::string name;
  std::string uuid;              ///< Empty where torch gives none.
  std::int64_t total_bytes = 0;  ///< 0 where torch gives none.

  static void layout(auto& io, auto& self) {
    io.label(self.name);
    io.label(self.uuid);
    io.integer(self.total_bytes);
  }
};

enum class AllocatorField : std::uint8_t {
  peak_reserved_bytes,
  refused_bytes,  ///< These three are of the latest request that the allocator could not meet.
  allocated_at_refusal_bytes,
  reserved_at_refusal_bytes,
  count,
};

/// What torch's allocator for the device has been through. It replaces any earlier one.
struct AllocatorState {
  static constexpr auto kType = RecordType::allocator_state;
  Figures<AllocatorField> figures{};

  static void layout(auto& io, auto& self) { io.amounts(self.figures); }
};

enum class DeviceField : std::uint8_t {
  index,            ///< The driver's, which CUDA_VISIBLE_DEVICES does not change.
  allocated_bytes,  ///< These two are torch's, and are left out if it grew during the reading.
  reserved_bytes,
  process_bytes,
  used_bytes,
  total_bytes,
  utilization_percent,
  power_mw,
  energy_mj,  ///< Since the driver was loaded.
  temperature_c,
  clock_reasons,  ///< NVML's bits for why the clock is held down.
  clock_mhz,
  max_clock_mhz,
  power_limit_mw,
  default_power_limit_mw,
  count,
};

/// A reading of the device by its driver.
struct DeviceSample {
  static constexpr auto kType = RecordType::device_sample;
  std::int64_t time_ns = 0;
  Figures<DeviceField> figures{};

  static void layout(auto& io, auto& self) {
    io.integer(self.time_ns);
    io.amounts(self.figures);
  }
};

/// Memory records are of the device from here on. Those before it are of the host.
struct DeviceMemoryBegins {
  static constexpr auto kType = RecordType::device_memory_begins;
  std::uint64_t host_windows = 0;  ///< How many came before, not counting provisional ones.

  static void layout(auto& io, auto& self) { io.number(self.host_windows); }
};

/// What a process computes on, which decides its peak rate. A later one replaces an earlier one.
struct Processor {
  static constexpr auto kType = RecordType::processor;
  std::string device{};     ///< As its driver names it.
  std::string precision{};  ///< Of its matrix products: a dtype, or "tfloat32". Empty if unknown.
  double given_peak = 0;    ///< The user's FLOP/s for one device; 0 if none was given.

  bool operator==(const Processor&) const = default;

  static void layout(auto& io, auto& self) {
    io.text(self.device);
    io.text(self.precision);
    io.real(self.given_peak);
    io.require(std::isfinite(self.given_peak) && self.given_peak >= 0);
  }
};

/// Why the steps that have no FLOPs have none. A later one replaces an earlier one.
struct UnknownFlops {
  static constexpr auto kType = RecordType::unknown_flops;
  std::string why{};

  static void layout(auto& io, auto& self) { io.text(self.why); }
};

}  // namespace stepscope::store
