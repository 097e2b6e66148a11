#pragma once

#include <cstddef>
#include <filesystem>

namespace stepscope::fuzz {

/// How many ways there are to read a run: the summary, the series, the report and each export.
std::size_t count_of_ways();

/// Reads `run` in one of them. Refusing it with an Error is fine, and returns false. Throws
/// something else if the output is not what its format promises.
bool read_run(const std::filesystem::path& run, std::size_t way);

}  // namespace stepscope::fuzz
