#include "analyze/step_memory.hpp"

#include <algorithm>

namespace stepscope::analyze {

std::map<std::int64_t, store::Memory> memory_by_step(const store::ProcessLog& log) {
  std::map<std::int64_t, store::Memory> by_step;
  if (!log.memory_source || log.memory_source->method.empty()) return by_step;
  bool continues = false;
  store::Memory joined;
  for (const store::Memory& window : log.memory) {
    store::Memory next = window;
    if (continues) {
      if (store::total(joined.at_peak) >= store::total(window.at_peak))
        next.at_peak = joined.at_peak;
      for (std::size_t i = 0; i < next.max.size(); ++i)
        next.max[i] = std::max(next.max[i], joined.max[i]);
    }
    joined = next;
    continues = window.window == store::MemoryWindow::part;
    if (window.window == store::MemoryWindow::step) by_step[window.step] = joined;
  }
  return by_step;
}

}  // namespace stepscope::analyze
