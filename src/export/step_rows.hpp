// A row for each step of each rank and attempt. docs/export.md lists the columns.
#pragma once

#include <functional>
#include <string_view>

#include "store/layout.hpp"

namespace stepscope::present {

using TextSink = std::function<void(std::string_view)>;

void write_steps_csv(const store::RunFiles& run, const TextSink& write);
void write_steps_jsonl(const store::RunFiles& run, const TextSink& write);

}  // namespace stepscope::present
