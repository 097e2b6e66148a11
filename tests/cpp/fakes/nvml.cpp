// Stands in for NVML, on a machine with three GPUs, a MIG slice and a device that hangs.
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <string_view>

namespace {

constexpr int kInvalidArgument = 2;
constexpr int kUnsupported = 3;
constexpr int kNotFound = 6;
constexpr std::uint64_t kGibibyte = 1 << 30;

struct Device {
  std::string_view uuid;
  unsigned index;
  bool is_slice = false;
  bool has_host_pids = false;
  bool hangs = false;
};

constexpr std::array kDevices = {
    Device{"GPU-00000000-0000-0000-0000-000000000000", 0},
    Device{.uuid = "GPU-11111111-1111-1111-1111-111111111111", .index = 1, .has_host_pids = true},
    Device{"GPU-22222222-2222-2222-2222-222222222222", 2},
    Device{.uuid = "MIG-33333333-3333-3333-3333-333333333333", .index = 0, .is_slice = true},
    Device{.uuid = "GPU-44444444-4444-4444-4444-444444444444", .index = 4, .hangs = true}};

struct Memory {
  unsigned version;
  std::uint64_t total, reserved, free, used;
};

struct Process {
  unsigned pid;
  std::uint64_t used;
  unsigned gpu_instance, compute_instance;
};

std::atomic<int> users{0};
std::atomic<bool> is_hanging{false};
std::atomic<std::uint64_t> energy_mj{0};

template <class Value>
int unless_slice(const Device* device, Value* out, Value value) {
  if (device->is_slice) return kUnsupported;
  *out = value;
  return 0;
}

}  // namespace

extern "C" {

int fake_users() { return users; }
int fake_is_hanging() { return is_hanging ? 1 : 0; }
int fake_answer() { return is_hanging.exchange(false) ? 1 : 0; }

int nvmlInit_v2() { return ++users > 0 ? 0 : 1; }
int nvmlShutdown() { return --users >= 0 ? 0 : 1; }

int nvmlDeviceGetHandleByUUID(const char* uuid, const void** handle) {
  for (const Device& device : kDevices) {
    if (device.uuid != uuid) continue;
    *handle = &device;
    return 0;
  }
  return kNotFound;
}

int nvmlDeviceGetIndex(const Device* device, unsigned* index) {
  if (device->hangs) is_hanging = true;
  while (device->hangs && is_hanging) ::usleep(1000);
  return unless_slice(device, index, device->index);
}

int nvmlDeviceGetMemoryInfo_v2(const Device*, Memory* memory) {
  if (memory->version != (40 | 2 << 24)) return kInvalidArgument;
  *memory = {memory->version, 80 * kGibibyte, kGibibyte, 61 * kGibibyte, 18 * kGibibyte};
  return 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(const Device* device, unsigned* count, Process* list) {
  const auto pid = static_cast<unsigned>(::getpid());
  list[0] = {pid + 1, 3 * kGibibyte, ~0U, ~0U};
  list[1] = {device->has_host_pids ? pid + 2 : pid, 15 * kGibibyte, ~0U, ~0U};
  *count = 2;
  return 0;
}

int nvmlDeviceGetUtilizationRates(const Device* device, std::array<unsigned, 2>* rates) {
  return unless_slice(device, rates, {90, 40});
}

int nvmlDeviceGetPowerUsage(const Device* device, unsigned* mw) {
  return unless_slice(device, mw, 100'000 * (device->index + 1));
}

int nvmlDeviceGetTotalEnergyConsumption(const Device* device, std::uint64_t* mj) {
  return unless_slice<std::uint64_t>(device, mj, energy_mj += 5000);
}

int nvmlDeviceGetTemperature(const Device* device, unsigned, unsigned* celsius) {
  return unless_slice(device, celsius, 60 + device->index);
}

// Only the older name, as in drivers before 535.
int nvmlDeviceGetCurrentClocksThrottleReasons(const Device* device, std::uint64_t* reasons) {
  return unless_slice<std::uint64_t>(device, reasons, 0);
}

// torch requires these of any NVML that it finds, to word its out-of-memory error.
int nvmlDeviceGetHandleByPciBusId_v2() { return kUnsupported; }
int nvmlDeviceGetNvLinkRemoteDeviceType() { return kUnsupported; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kUnsupported; }
int nvmlDeviceGetComputeRunningProcesses() { return kUnsupported; }
int nvmlSystemGetCudaDriverVersion_v2() { return kUnsupported; }
}
