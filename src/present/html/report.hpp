#pragma once

#include <string>

#include "analyze/summary/summary.hpp"

namespace stepscope::present {

/// A run as one HTML page that loads nothing and runs no script. Throws Error if it cannot be read.
std::string report_html(const steps::RunFiles& run, std::vector<analyze::Profile> traced = {});

}  // namespace stepscope::present
