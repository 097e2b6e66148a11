#include "analyze/step_memory.hpp"

#include <algorithm>

namespace stepscope::analyze {

const store::Memory* StepMemory::add(const store::Memory& window) {
  using store::MemoryWindow;
  if (window.window == MemoryWindow::provisional) return nullptr;
  if (!continues_ && window.window == MemoryWindow::step) return &window;
  const store::Memory earlier = std::exchange(joined_, window);
  if (std::exchange(continues_, window.window == MemoryWindow::part)) {
    if (store::total(earlier.at_peak) >= store::total(window.at_peak))
      joined_.at_peak = earlier.at_peak;
    for (std::size_t i = 0; i < joined_.max.size(); ++i) {
      joined_.max[i] = std::max(joined_.max[i], earlier.max[i]);
    }
  }
  return window.window == MemoryWindow::step ? &joined_ : nullptr;
}

std::map<std::int64_t, store::Memory> memory_by_step(const store::ProcessLog& log) {
  std::map<std::int64_t, store::Memory> by_step;
  if (!log.has_memory()) return by_step;
  StepMemory steps;
  for (const store::Memory& window : log.memory) {
    if (const store::Memory* memory = steps.add(window)) by_step[window.step] = *memory;
  }
  return by_step;
}

}  // namespace stepscope::analyze
