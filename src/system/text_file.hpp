// Reads the small text files of /proc and /sys.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace stepscope::system {

/// Empty if the file cannot be read.
std::string read_text(const std::filesystem::path& path);

std::vector<std::string_view> split(std::string_view text, char separator);

/// The integer at the start of `text`, after any blanks.
std::optional<std::int64_t> leading_number(std::string_view text);

/// The integer after `key` on the line that starts with it, as in "MemTotal:  123 kB".
std::optional<std::int64_t> keyed_number(std::string_view text, std::string_view key);

}  // namespace stepscope::system
