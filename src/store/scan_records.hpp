// What a scanned step adds: its time and its memory by module. The training thread writes the
// first record and the ledger the second. They meet in the reader, by step and by module id.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "store/records.hpp"

namespace stepscope::store {

/// An index into ScannedModules::modules.
using ModuleId = std::uint32_t;
inline constexpr ModuleId kNoModule = 0;
inline constexpr std::size_t kMaxModules = 16'384;
inline constexpr std::size_t kMaxShapesPerModule = 32;

/// A kind of tensor that a module owns or makes. A block gets the shape that has its size.
struct TensorShape {
  std::int64_t bytes = 0;
  bool is_weight = false;  ///< A parameter, its gradient or its optimizer state.
  std::string dtype{};
  std::vector<std::int64_t> sizes{};
};

struct ScannedModule {
  std::string name{};
  std::int64_t forward_ns = 0;  ///< Its own, without its children's.
  std::int64_t backward_ns = 0;
  std::vector<TensorShape> shapes{};
};

struct ScannedModules {
  static constexpr auto kType = RecordType::scanned_modules;
  std::int64_t step = 0;
  std::vector<ScannedModule> modules{};
};

struct ScannedBlock {
  LargeBlock block;
  ModuleId module = kNoModule;
};

struct ModuleBytes {
  ModuleId module = kNoModule;
  BytesByCategory bytes{};
};

/// The fullest moment of a stretch of the step that began at `time_ns`.
struct CurvePoint {
  std::int64_t time_ns = 0;
  PhaseId phase = 0;
  BytesByCategory bytes{};
};

struct ScannedMemory {
  static constexpr auto kType = RecordType::scanned_memory;
  std::int64_t step = 0;
  std::int64_t peak_bytes = 0;
  PhaseId peak_phase = 0;
  std::vector<ScannedBlock> largest{};
  std::vector<ModuleBytes> at_peak{};
  std::vector<CurvePoint> curve{};
};

void encode(std::string& body, const ScannedModules& record);
void encode(std::string& body, const ScannedMemory& record);
void decode(Cursor& body, ScannedModules& record);
void decode(Cursor& body, ScannedMemory& record);

}  // namespace stepscope::store
