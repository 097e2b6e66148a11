#pragma once

#include <filesystem>
#include <string>

namespace stepscope::present {

/// A run, by its own directory, as one HTML page that loads nothing and runs no script.
/// Throws Error if the run cannot be read.
std::string report_html(const std::filesystem::path& run);

}  // namespace stepscope::present
