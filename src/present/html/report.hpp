#pragma once

#include <string>

#include "steps/vocabulary.hpp"

namespace stepscope::present {

/// A run as one HTML page that loads nothing and runs no script. Throws Error if it cannot be read.
std::string report_html(const steps::RunFiles& run);

}  // namespace stepscope::present
