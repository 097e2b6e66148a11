// Names and messages are meant to be UTF-8, but a path or a damaged file may hold any bytes.
#pragma once

#include <cstddef>
#include <optional>
#include <string_view>

namespace stepscope {

struct Character {
  std::string_view bytes;
  std::optional<char32_t> code;  ///< Nothing for a byte that is no part of a character.
};

/// Takes one character, or one stray byte, off the front of `text`, which is not empty.
Character take_character(std::string_view& text);

/// At most `max_bytes` of `text`, ending between two characters.
std::string_view cut_text(std::string_view text, std::size_t max_bytes);

}  // namespace stepscope
