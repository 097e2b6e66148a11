#pragma once

#include <filesystem>
#include <string>

#include "analyze/summary.hpp"

namespace stepscope::present {

/// What `stepscope show` prints.
std::string summary_text(const analyze::Summary& summary, bool color);

/// The few lines that are printed when training ends.
std::string brief_text(const analyze::Summary& summary, const std::filesystem::path& run);

/// The brief text for a training process to print; if the run is too long to read there, how to see
/// it.
std::string closing_text(const store::RunFiles& run);

}  // namespace stepscope::present
