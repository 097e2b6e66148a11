#include "store/scan_records.hpp"

#include <algorithm>

#include "base/limits.hpp"

namespace stepscope::store {
namespace {

constexpr std::size_t kMaxDimensions = 64;

std::uint32_t read_below(Cursor& in, std::uint64_t end) {
  const std::uint64_t value = in.varint();
  if (value < end) return static_cast<std::uint32_t>(value);
  in.fail();
  return 0;
}

PhaseId read_phase(Cursor& in) { return read_below(in, std::uint64_t{1} << 32); }

std::string_view read_short_text(Cursor& in) {
  const std::string_view text = in.text();
  if (text.size() <= kMaxNameBytes) return text;
  in.fail();
  return {};
}

template <class Item>
void read_length(Cursor& in, std::vector<Item>& items, std::size_t longest) {
  items.resize(read_below(in, std::min(longest, in.rest().size()) + 1));
}

void append_bytes(std::string& out, const BytesByCategory& bytes) {
  for (const std::int64_t size : bytes) append_int(out, size);
}

void read_bytes(Cursor& in, BytesByCategory& bytes) {
  for (std::int64_t& size : bytes) size = in.integer();
}

}  // namespace

void encode(std::string& body, const ScannedModules& record) {
  append_int(body, record.step);
  append_varint(body, record.modules.size());
  for (const ScannedModule& module : record.modules) {
    append_text(body, module.name);
    append_int(body, module.forward_ns);
    append_int(body, module.backward_ns);
    append_varint(body, module.shapes.size());
    for (const TensorShape& shape : module.shapes) {
      append_int(body, shape.bytes);
      append_varint(body, shape.is_weight ? 1 : 0);
      append_text(body, shape.dtype);
      append_varint(body, shape.sizes.size());
      for (const std::int64_t size : shape.sizes) append_int(body, size);
    }
  }
}

void decode(Cursor& body, ScannedModules& record) {
  record.step = body.integer();
  read_length(body, record.modules, kMaxModules);
  for (ScannedModule& module : record.modules) {
    module.name = read_short_text(body);
    module.forward_ns = body.integer();
    module.backward_ns = body.integer();
    read_length(body, module.shapes, kMaxShapesPerModule);
    for (TensorShape& shape : module.shapes) {
      shape.bytes = body.integer();
      shape.is_weight = body.varint() != 0;
      shape.dtype = read_short_text(body);
      read_length(body, shape.sizes, kMaxDimensions);
      for (std::int64_t& size : shape.sizes) size = body.integer();
    }
  }
}

void encode(std::string& body, const ScannedMemory& record) {
  append_int(body, record.step);
  append_int(body, record.peak_bytes);
  append_varint(body, record.peak_phase);
  append_varint(body, record.largest.size());
  for (const auto& [block, module] : record.largest) {
    append_int(body, block.bytes);
    append_varint(body, index_of(block.category));
    append_varint(body, block.birth_phase);
    append_varint(body, module);
  }
  append_varint(body, record.at_peak.size());
  for (const ModuleBytes& part : record.at_peak) {
    append_varint(body, part.module);
    append_bytes(body, part.bytes);
  }
  append_varint(body, record.curve.size());
  for (const CurvePoint& point : record.curve) {
    append_int(body, point.time_ns);
    append_varint(body, point.phase);
    append_bytes(body, point.bytes);
  }
}

void decode(Cursor& body, ScannedMemory& record) {
  record.step = body.integer();
  record.peak_bytes = body.integer();
  record.peak_phase = read_phase(body);
  read_length(body, record.largest, kMaxModules);
  for (auto& [block, module] : record.largest) {
    block.bytes = body.integer();
    block.category = static_cast<Category>(read_below(body, kCategoryNames.size()));
    block.birth_phase = read_phase(body);
    module = read_below(body, kMaxModules);
  }
  read_length(body, record.at_peak, kMaxModules);
  for (ModuleBytes& part : record.at_peak) {
    part.module = read_below(body, kMaxModules);
    read_bytes(body, part.bytes);
  }
  read_length(body, record.curve, kMaxModules);
  for (CurvePoint& point : record.curve) {
    point.time_ns = body.integer();
    point.phase = read_phase(body);
    read_bytes(body, point.bytes);
  }
}

}  // namespace stepscope::store
