// Samples of the training thread's Python stack. Stacks share their outer calls, so they form a
// tree, and a sample names one node of it. A line or a node is written before its first use.
#pragma once

#include <limits>

#include "store/records/codec.hpp"
#include "store/vocabulary.hpp"

namespace stepscope::store {

inline constexpr std::uint32_t kMaxCodeLines = 4096;
inline constexpr std::uint32_t kMaxStackNodes = 24576;

/// Lines are numbered from 0, in the order of their records.
struct CodeLine {
  static constexpr auto kType = RecordType::code_line;
  std::uint32_t id = 0;
  std::string function{};
  std::string file{};
  std::int64_t line = 0;

  static void layout(auto& io, auto& self) {
    io.number(self.id, kMaxCodeLines - 1);
    io.text(self.function);
    io.text(self.file);
    io.integer(self.line);
  }
};

/// Node 0 is the root, which has no record.
struct StackNode {
  static constexpr auto kType = RecordType::stack_node;
  std::uint32_t id = 0;
  std::uint32_t caller = 0;
  std::uint32_t code_line = 0;

  static void layout(auto& io, auto& self) {
    io.number(self.id, kMaxStackNodes - 1);
    io.number(self.caller, kMaxStackNodes - 1);
    io.number(self.code_line, kMaxCodeLines - 1);
    io.require(self.caller < self.id);
  }
};

/// What a thread was doing when it was sampled.
enum class Activity : std::uint8_t {
  native,   ///< Running without the interpreter's lock, as in a tensor operator.
  python,   ///< Running, and holding that lock.
  blocked,  ///< Asleep, or waiting for a file, a lock or another process.
  device_wait,
  collection,  ///< In the garbage collector.
};

struct StackSample {
  static constexpr auto kType = RecordType::stack_sample;
  std::int64_t step = 0;
  PhaseId phase = 0;
  std::uint32_t node = 0;
  Activity activity = Activity::native;
  std::uint32_t milliseconds = 0;  ///< The time that it stands for.

  static void layout(auto& io, auto& self) {
    io.integer(self.step);
    io.number(self.phase, std::numeric_limits<PhaseId>::max());
    io.number(self.node, kMaxStackNodes - 1);
    io.number(self.activity, Activity::collection);
    io.number(self.milliseconds, std::numeric_limits<std::uint32_t>::max());
  }
};

}  // namespace stepscope::store
