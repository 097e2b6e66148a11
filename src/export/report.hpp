#pragma once

#include <filesystem>
#include <string>

#include "store/layout.hpp"

namespace stepscope::present {

/// A run, by its own directory, as one HTML page that loads nothing and runs no script.
/// Throws Error if the run cannot be read.
std::string report_html(const store::RunFiles& run);

}  // namespace stepscope::present
