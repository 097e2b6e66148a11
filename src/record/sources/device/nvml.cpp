#include "record/sources/device/nvml.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

namespace stepscope::system {
namespace {

using store::DeviceField;

// These follow nvml.h.
constexpr int kSuccess = 0;
constexpr int kFunctionNotFound = 13;
constexpr unsigned kSmClock = 1;
constexpr unsigned kDieSensor = 0;

struct Utilization {
  unsigned gpu;
  unsigned memory;
};

struct MemoryV1 {
  std::uint64_t total;
  std::uint64_t free;
  std::uint64_t used;
};

struct MemoryV2 {
  unsigned version = sizeof(MemoryV2) | 2U << 24;
  std::uint64_t total = 0;
  std::uint64_t reserved = 0;
  std::uint64_t free = 0;
  std::uint64_t used = 0;
};

struct ProcessInfo {
  unsigned pid;
  std::uint64_t used;
  unsigned gpu_instance;
  unsigned compute_instance;
};

constexpr unsigned kMaxProcesses = 256;

/// NVML marks a value that it does not have with all ones.
std::optional<std::int64_t> amount(std::uint64_t value) {
  return value <= INT64_MAX ? std::optional(static_cast<std::int64_t>(value)) : std::nullopt;
}

}  // namespace

template <class... Arguments>
int NvmlDevice::call(const char* function, Arguments... arguments) const {
  const auto found = reinterpret_cast<int (*)(Arguments...)>(::dlsym(library_, function));
  return found != nullptr ? found(arguments...) : kFunctionNotFound;
}

template <class Value, class... Arguments>
std::optional<std::int64_t> NvmlDevice::get(const char* function, Arguments... arguments) const {
  Value value = 0;
  return call(function, handle_, arguments..., &value) == kSuccess ? amount(value) : std::nullopt;
}

// The library is never unloaded: others in the process may use it, and it has threads of its own.
NvmlDevice::NvmlDevice(const std::string& uuid, const std::string& library)
    : library_(::dlopen(library.c_str(), RTLD_LAZY)) {
  if (library_ == nullptr) throw Error("NVIDIA's " + library + " could not be loaded");
  if (const int error = call("nvmlInit_v2"); error != kSuccess) {
    throw Error("NVML did not start; its error is " + std::to_string(error));
  }
  for (const std::string& name : {"GPU-" + uuid, "MIG-" + uuid, uuid}) {
    if (call("nvmlDeviceGetHandleByUUID", name.c_str(), &handle_) == kSuccess) return;
  }
  call("nvmlShutdown");
  throw Error("NVML knows no device with the UUID " + uuid);
}

// NVML counts its users, so this ends no one else's use.
NvmlDevice::~NvmlDevice() { call("nvmlShutdown"); }

void NvmlDevice::read_memory(store::Figures<DeviceField>& figures) const {
  // The older call counts what the driver sets aside as used.
  MemoryV1 memory{};
  if (MemoryV2 newer; call("nvmlDeviceGetMemoryInfo_v2", handle_, &newer) == kSuccess) {
    memory = {newer.total, newer.free, newer.used};
  } else if (call("nvmlDeviceGetMemoryInfo", handle_, &memory) != kSuccess) {
    return;
  }
  figures.add(DeviceField::used_bytes, amount(memory.used));
  figures.add(DeviceField::total_bytes, amount(memory.total));
}

std::optional<std::int64_t> NvmlDevice::process_bytes() const {
  std::vector<ProcessInfo> processes(kMaxProcesses);
  unsigned count = kMaxProcesses;
  if (call("nvmlDeviceGetComputeRunningProcesses_v3", handle_, &count, processes.data()) !=
      kSuccess) {
    return std::nullopt;
  }
  processes.resize(std::min(count, kMaxProcesses));
  // In a container the ids may be the host's. This process is on the device, so a sole one is it.
  const auto ours = count == 1 ? processes.begin()
                               : std::ranges::find(processes, static_cast<unsigned>(::getpid()),
                                                   &ProcessInfo::pid);
  return ours != processes.end() ? amount(ours->used) : std::nullopt;
}

store::Figures<DeviceField> NvmlDevice::read() const {
  store::Figures<DeviceField> figures;
  figures.add(DeviceField::index, get<unsigned>("nvmlDeviceGetIndex"));
  figures.add(DeviceField::process_bytes, process_bytes());
  read_memory(figures);
  if (Utilization use{}; call("nvmlDeviceGetUtilizationRates", handle_, &use) == kSuccess) {
    figures.add(DeviceField::utilization_percent, amount(use.gpu));
  }
  figures.add(DeviceField::power_mw, get<unsigned>("nvmlDeviceGetPowerUsage"));
  figures.add(DeviceField::energy_mj, get<std::uint64_t>("nvmlDeviceGetTotalEnergyConsumption"));
  figures.add(DeviceField::temperature_c, get<unsigned>("nvmlDeviceGetTemperature", kDieSensor));
  const auto reasons = get<std::uint64_t>("nvmlDeviceGetCurrentClocksEventReasons");
  figures.add(DeviceField::clock_reasons,
              reasons ? reasons : get<std::uint64_t>("nvmlDeviceGetCurrentClocksThrottleReasons"));
  figures.add(DeviceField::clock_mhz, get<unsigned>("nvmlDeviceGetClockInfo", kSmClock));
  figures.add(DeviceField::max_clock_mhz, get<unsigned>("nvmlDeviceGetMaxClockInfo", kSmClock));
  figures.add(DeviceField::power_limit_mw, get<unsigned>("nvmlDeviceGetEnforcedPowerLimit"));
  figures.add(DeviceField::default_power_limit_mw,
              get<unsigned>("nvmlDeviceGetPowerManagementDefaultLimit"));
  return figures;
}

}  // namespace stepscope::system
