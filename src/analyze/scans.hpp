// Time and memory by module, from scanned steps.
#pragma once

#include <string>
#include <vector>

#include "analyze/summary.hpp"
#include "store/process_log.hpp"

namespace stepscope::analyze {

/// The first few scanned steps of one process, and the one with the highest peak.
std::vector<Scan> scans_of(const store::ProcessLog& log);

/// Gives a peak's blocks their modules and shapes, if a scanned step had the same peak.
void name_blocks(Peak& peak, const store::ProcessLog& log);

/// A scan's modules with their repeats added up, as in "layers.*.mlp". In the model's order.
std::vector<ModuleUse> merge_repeats(const std::vector<ModuleUse>& modules);

}  // namespace stepscope::analyze
