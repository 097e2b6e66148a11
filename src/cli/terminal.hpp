#pragma once

#include <string_view>

namespace stepscope::cli {

/// Writes to stdout. Throws Error if that fails, so that a full disk does not pass for success.
void print(std::string_view text);

/// Writes "stepscope: <message>" to stderr, as one line.
void print_error(std::string_view message);

}  // namespace stepscope::cli
