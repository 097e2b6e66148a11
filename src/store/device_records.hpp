// The records of an accelerator. docs/format.md is the reference.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "store/records.hpp"

namespace stepscope::store {

constexpr StepField device_time_field(PhaseId phase) {
  return static_cast<StepField>(static_cast<PhaseId>(StepField::device_data_ns) + phase);
}

/// The accelerator that a process trains on, as torch describes it.
struct Device {
  static constexpr auto kType = RecordType{18};
  std::string name;
  std::string uuid;              ///< Empty where torch gives none.
  std::int64_t total_bytes = 0;  ///< 0 where torch gives none.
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
  static constexpr auto kType = RecordType{19};
  Figures<AllocatorField> figures{};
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
  static constexpr auto kType = RecordType{20};
  std::int64_t time_ns = 0;
  Figures<DeviceField> figures{};
};

/// Memory records are of the device from here on. Those before it are of the host.
struct DeviceMemoryBegins {
  static constexpr auto kType = RecordType{21};
  std::uint64_t host_windows = 0;  ///< How many came before, not counting provisional ones.
};

void encode(std::string& body, const Device& record);
void encode(std::string& body, const AllocatorState& record);
void encode(std::string& body, const DeviceSample& record);
void encode(std::string& body, const DeviceMemoryBegins& record);

void decode(Cursor& body, Device& record);
void decode(Cursor& body, AllocatorState& record);
void decode(Cursor& body, DeviceSample& record);
void decode(Cursor& body, DeviceMemoryBegins& record);

struct DeviceLog {
  std::optional<Device> identity;
  Figures<AllocatorField> allocator;
  std::vector<DeviceSample> samples;
  std::uint64_t host_windows = 0;

  /// Takes a record if its type is one of this file's. False if it is, and is malformed.
  bool add(const RawRecord& raw);
};

}  // namespace stepscope::store
