// Reads an NVIDIA device through the driver's management library, which is loaded at run time so
// that nothing needs CUDA to build. Any call here can take seconds, or hang with a failing device.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "store/records.hpp"

namespace stepscope::system {

class NvmlDevice {
 public:
  /// `uuid` may lack its "GPU-" or "MIG-", as torch's does. NVML's own numbering ignores
  /// CUDA_VISIBLE_DEVICES, so an index would not do. Throws Error with the reason if it cannot.
  NvmlDevice(const std::string& uuid, const std::string& library);
  NvmlDevice(const NvmlDevice&) = delete;
  NvmlDevice& operator=(const NvmlDevice&) = delete;
  ~NvmlDevice();

  /// What the device does not support is left out.
  [[nodiscard]] store::Figures<store::DeviceField> read() const;

 private:
  template <class... Arguments>
  int call(const char* function, Arguments... arguments) const;
  template <class Value, class... Arguments>
  std::optional<std::int64_t> get(const char* function, Arguments... arguments) const;
  void read_memory(store::Figures<store::DeviceField>& figures) const;
  [[nodiscard]] std::optional<std::int64_t> process_bytes() const;

  void* library_;
  void* handle_ = nullptr;
};

}  // namespace stepscope::system
