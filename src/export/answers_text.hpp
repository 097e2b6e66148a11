// The sections of `stepscope show` that answer a question, where the rest give figures. Each is
// empty if it has nothing to say.
#pragma once

#include <string>

#include "analyze/summary.hpp"

namespace stepscope::present {

std::string findings_section(const analyze::Summary& summary, bool color);
/// What was in memory when a run died.
std::string last_seen_section(const analyze::Summary& summary, bool color);
std::string largest_section(const analyze::Summary& summary, bool color);
std::string modules_section(const analyze::Summary& summary, bool color);

/// Where and why an attempt ended, to follow the word "ended"; nothing if it finished.
std::string ending_phrase(const analyze::AttemptSummary& attempt, int world_size);
/// What to say of a run with no findings.
std::string all_clear(const analyze::Summary& summary);
/// "4×512×32000 float32", or nothing.
std::string shape_phrase(const analyze::LargeBlock& block);

/// The scan that named the peak's blocks, else the fullest; null if there is none.
const analyze::Scan* main_scan(const analyze::Summary& summary);
/// Up to `count` of a scan's modules, repeats merged, that take the most time or memory.
std::vector<analyze::ModuleUse> costliest_modules(const analyze::Scan& scan, std::size_t count);

}  // namespace stepscope::present
