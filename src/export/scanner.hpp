// A scanned step in the form of HFResourceScanner's JSON. docs/scanner.md gives each key's meaning.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "store/layout.hpp"

namespace stepscope::present {

struct Scan {
  std::int64_t step = 0;
  std::string json;
};

/// Rank 0's scanned step nearest to `wanted`, or its first, in the last attempt that has one.
std::optional<Scan> scan_nearest(const store::RunFiles& run, std::optional<std::int64_t> wanted);

}  // namespace stepscope::present
