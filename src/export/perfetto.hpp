#pragma once

#include <filesystem>

#include "export/step_rows.hpp"
#include "store/layout.hpp"

namespace stepscope::present {

/// Writes a run in the Trace Event JSON format, which Perfetto and Chrome open: a process for each
/// rank, with steps and phases as slices and memory as counters. Throws Error if it cannot be read.
void write_perfetto(const store::RunFiles& run, const TextSink& out);

}  // namespace stepscope::present
