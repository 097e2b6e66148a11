#pragma once

#include <cstdint>
#include <map>

#include "store/process_log.hpp"

namespace stepscope::analyze {

/// The memory of each step for which it is known, with the parts of a long window joined.
std::map<std::int64_t, store::Memory> memory_by_step(const store::ProcessLog& log);

/// Finds each step's memory in a stream of Memory records, where a long window comes in parts.
class StepMemory {
 public:
  /// That of `window.step`, if this record closes the step. Valid while `window` and this are.
  const store::Memory* add(const store::Memory& window);

 private:
  store::Memory joined_;
  bool continues_ = false;
};

}  // namespace stepscope::analyze
