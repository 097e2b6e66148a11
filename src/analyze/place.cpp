#include "analyze/place.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "base/units.hpp"
#include "store/vocabulary.hpp"

namespace stepscope {

std::string format_place(std::int64_t step, const std::string& phase) {
  const auto* built_in = std::ranges::find(store::kPhaseNames, phase);
  if (built_in < store::kPhaseNames.begin() + store::kStepPhaseCount) {
    return fmt::format("{} of step {}", phase, format_count(step));
  }
  return step > 0 ? fmt::format("{}, at step {}", phase, format_count(step)) : phase;
}

}  // namespace stepscope
