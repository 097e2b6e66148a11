// The dense peak FLOP/s of devices. docs/flops.md has the table's sources.
#pragma once

#include <optional>
#include <string_view>

#include "store/records.hpp"

namespace stepscope::steps {

/// `device` is the driver's name for it, and `precision` a dtype or "tfloat32". Nothing unless the
/// table has this very device: a near name is often a very different chip.
std::optional<double> peak_rate_of(std::string_view device, std::string_view precision);

/// The rate that the user gave, else the table's.
inline std::optional<double> peak_rate_of(const store::Processor& processor) {
  if (processor.given_peak > 0) return processor.given_peak;
  return peak_rate_of(processor.device, processor.precision);
}

}  // namespace stepscope::steps
