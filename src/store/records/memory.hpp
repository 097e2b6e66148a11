// The records of tensor memory, and of what a scanned step adds: its time and memory by module.
#pragma once

#include "store/records/codec.hpp"

namespace stepscope::store {

enum class MemoryWindow : std::uint8_t {
  step,         ///< Up to the end of `step`.
  between,      ///< Outside steps, after `step`.
  part,         ///< The first part of a window too long to hold; the next record continues it.
  provisional,  ///< A window that is still open. Any later Memory record replaces it.
};

struct Memory {
  static constexpr auto kType = RecordType::memory;
  MemoryWindow window = MemoryWindow::step;
  std::int64_t step = 0;
  std::int64_t peak_step = 0;
  PhaseId peak_phase = 0;
  BytesByCategory at_peak{};
  BytesByCategory max{};
  BytesByCategory at_end{};

  static void layout(auto& io, auto& self) {
    io.number(self.window, MemoryWindow::provisional);
    io.integer(self.step);
    io.offset(self.peak_step, self.step);
    io.number(self.peak_phase);
    // A category's distances below its maximum are mostly zero, and take a byte each.
    for (std::size_t i = 0; i < self.max.size(); ++i) {
      io.integer(self.max[i]);
      io.offset(self.at_peak[i], self.max[i]);
      io.offset(self.at_end[i], self.max[i]);
    }
  }
};

inline std::int64_t total(const BytesByCategory& bytes) {
  std::int64_t sum = 0;
  for (const std::int64_t part : bytes) sum = wrapping_add(sum, part);
  return sum;
}

struct LargeBlock {
  std::int64_t bytes = 0;
  Category category = Category::other;
  PhaseId birth_phase = 0;

  static void layout(auto& io, auto& self) {
    io.integer(self.bytes);
    io.number(self.category, Category::other);
    io.number(self.birth_phase);
  }
};

/// The largest allocations at the peak of the Memory record just before it.
struct LargestBlocks {
  static constexpr auto kType = RecordType::largest_blocks;
  std::vector<LargeBlock> blocks;

  static void layout(auto& io, auto& self) {
    io.list(self.blocks, kMaxListItems, [&io](auto& block) { LargeBlock::layout(io, block); });
  }
};

/// An index into ScannedModules::modules.
using ModuleId = std::uint32_t;
inline constexpr ModuleId kNoModule = 0;
inline constexpr std::size_t kMaxModules = 16'384;
inline constexpr std::size_t kMaxShapesPerModule = 32;
inline constexpr std::size_t kMaxShapeDimensions = 64;

/// A kind of tensor that a module owns or makes. An allocation gets the shape of its size.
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

/// The training thread writes this, and the memory thread ScannedMemory. Readers match the two by
/// step and by module id.
struct ScannedModules {
  static constexpr auto kType = RecordType::scanned_modules;
  std::int64_t step = 0;
  std::vector<ScannedModule> modules{};

  static void layout(auto& io, auto& self) {
    io.integer(self.step);
    io.list(self.modules, kMaxModules, [&io](auto& module) {
      io.name(module.name);
      io.integer(module.forward_ns);
      io.integer(module.backward_ns);
      io.list(module.shapes, kMaxShapesPerModule, [&io](auto& shape) {
        io.integer(shape.bytes);
        io.flag(shape.is_weight);
        io.name(shape.dtype);
        io.list(shape.sizes, kMaxShapeDimensions, [&io](auto& size) { io.integer(size); });
      });
    });
  }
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

  static void layout(auto& io, auto& self) {
    io.integer(self.step);
    io.integer(self.peak_bytes);
    io.number(self.peak_phase);
    io.list(self.largest, kMaxModules, [&io](auto& scanned) {
      LargeBlock::layout(io, scanned.block);
      io.number(scanned.module, ModuleId{kMaxModules - 1});
    });
    io.list(self.at_peak, kMaxModules, [&io](auto& part) {
      io.number(part.module, ModuleId{kMaxModules - 1});
      for (auto& bytes : part.bytes) io.integer(bytes);
    });
    io.list(self.curve, kMaxModules, [&io](auto& point) {
      io.integer(point.time_ns);
      io.number(point.phase);
      for (auto& bytes : point.bytes) io.integer(bytes);
    });
  }
};

}  // namespace stepscope::store
