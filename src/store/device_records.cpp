#include "store/device_records.hpp"

#include "base/limits.hpp"

namespace stepscope::store {
namespace {

/// No figure of a device is negative, so differences between them cannot overflow.
template <class Field>
void read_amounts(Cursor& in, Figures<Field>& figures) {
  std::uint64_t mask = in.varint();
  for (std::size_t index = 0; mask != 0; ++index, mask >>= 1) {
    if ((mask & 1) == 0) continue;
    const std::int64_t value = in.integer();
    if (index < Figures<Field>::kCount && value >= 0) figures.add(static_cast<Field>(index), value);
  }
}

template <class Record, class Keep>
bool take(const RawRecord& raw, Keep keep) {
  if (!raw.is<Record>()) return true;
  std::optional<Record> record = raw.as<Record>();
  if (record) keep(*record);
  return record.has_value();
}

}  // namespace

void encode(std::string& body, const Device& record) {
  append_text(body, record.name);
  append_text(body, record.uuid);
  append_int(body, record.total_bytes);
}

void decode(Cursor& body, Device& record) {
  record.name = body.text().substr(0, kMaxNameBytes);
  record.uuid = body.text().substr(0, kMaxNameBytes);
  record.total_bytes = body.integer();
}

void encode(std::string& body, const AllocatorState& record) {
  append_figures(body, record.figures);
}

void decode(Cursor& body, AllocatorState& record) { read_amounts(body, record.figures); }

void encode(std::string& body, const DeviceSample& record) {
  append_int(body, record.time_ns);
  append_figures(body, record.figures);
}

void decode(Cursor& body, DeviceSample& record) {
  record.time_ns = body.integer();
  read_amounts(body, record.figures);
}

void encode(std::string& body, const DeviceMemoryBegins& record) {
  append_varint(body, record.host_windows);
}

void decode(Cursor& body, DeviceMemoryBegins& record) { record.host_windows = body.varint(); }

bool DeviceLog::add(const RawRecord& raw) {
  return take<Device>(raw, [this](Device& device) { identity = std::move(device); }) &&
         take<AllocatorState>(raw, [this](AllocatorState& state) { allocator = state.figures; }) &&
         take<DeviceSample>(raw, [this](DeviceSample& sample) { samples.push_back(sample); }) &&
         take<DeviceMemoryBegins>(
             raw, [this](DeviceMemoryBegins& begins) { host_windows = begins.host_windows; });
}

}  // namespace stepscope::store
