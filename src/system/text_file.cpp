#include "system/text_file.hpp"

#include <algorithm>
#include <charconv>

namespace stepscope::system {

TextFile::TextFile(const std::filesystem::path& path) : file_(File::open_to_read(path)) {}

std::string_view TextFile::read() {
  constexpr std::size_t kChunk = 4096;
  std::size_t size = 0;
  do {
    if (size == buffer_.size()) buffer_.resize(size + kChunk);
    size += file_.read(size, std::span(buffer_).subspan(size)).value_or(0);
  } while (size == buffer_.size());
  return {buffer_.data(), size};
}

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  while (!text.empty()) {
    const std::size_t end = std::min(text.find(separator), text.size());
    parts.push_back(text.substr(0, end));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return parts;
}

std::optional<std::int64_t> leading_number(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
  std::int64_t number = 0;
  if (std::from_chars(text.begin(), text.end(), number).ec != std::errc()) return std::nullopt;
  return number;
}

std::optional<std::int64_t> keyed_number(std::string_view text, std::string_view key) {
  for (std::size_t at = text.find(key); at != std::string_view::npos; at = text.find(key, at + 1)) {
    const std::string_view rest = text.substr(at + key.size());
    if ((at == 0 || text[at - 1] == '\n') && (rest.starts_with(':') || rest.starts_with(' '))) {
      return leading_number(rest.substr(1));
    }
  }
  return std::nullopt;
}

}  // namespace stepscope::system
