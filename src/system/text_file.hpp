// Reads the small text files of /proc and /sys.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/file.hpp"

namespace stepscope::system {

/// For a file that is read again and again: finding it costs more than reading it.
class TextFile {
 public:
  TextFile() = default;
  explicit TextFile(const std::filesystem::path& path);

  /// As it is now, until the next call. Empty if the file cannot be read.
  std::string_view read();

 private:
  File file_;
  std::string buffer_;
};

/// Empty if the file cannot be read.
inline std::string read_text(const std::filesystem::path& path) {
  return std::string(TextFile(path).read());
}

std::vector<std::string_view> split(std::string_view text, char separator);

/// The integer at the start of `text`, after any blanks.
std::optional<std::int64_t> leading_number(std::string_view text);

/// The integer after `key` on the line that starts with it, as in "MemTotal:  123 kB".
std::optional<std::int64_t> keyed_number(std::string_view text, std::string_view key);

}  // namespace stepscope::system
