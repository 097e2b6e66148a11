#include "base/yaml.hpp"

#include <algorithm>
#include <array>

namespace stepscope {
namespace {

/// Text is always quoted, so that `no`, `1.0` and `null` stay text.
std::string scalar(const Json& value) {
  std::string text = dump_json(value);
  if (value.is_number_float() && text.find('.') == std::string::npos && text != "null") {
    text.insert(text.find('e'), ".0");  // YAML 1.1 takes 1e-05 for text.
  }
  // YAML forbids or folds DEL, the C1 controls and two separators, which JSON leaves as they are.
  const auto needs_escape = [&text](std::string_view start) {
    return text.find(start) != std::string::npos;
  };
  constexpr std::array<std::string_view, 4> kStarts = {"\x7F", "\xC2", "\xE2\x80", "\xEF\xBF"};
  if (std::ranges::none_of(kStarts, needs_escape)) return text;
  std::string escaped;
  for (std::size_t i = 0; i < text.size();) {
    const auto lead = static_cast<unsigned char>(text[i]);
    const std::size_t size = lead < 0x80 ? 1 : lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
    const std::string character = text.substr(i, size);
    const bool odd =
        std::ranges::any_of(kStarts, [&](auto start) { return character.starts_with(start); });
    const std::string quoted = odd ? Json(character).dump(-1, ' ', /*ensure_ascii=*/true) : "";
    escaped += odd ? quoted.substr(1, quoted.size() - 2) : character;
    i += size;
  }
  return escaped;
}

std::string key_text(const std::string& key) {
  const auto is_letter = [](char c) { return (c >= 'a' && c <= 'z') || c == '_'; };
  constexpr std::array<std::string_view, 9> kNotText = {"y",   "n",    "yes",   "no",  "on",
                                                        "off", "true", "false", "null"};
  const bool plain =
      !key.empty() && is_letter(key[0]) && std::ranges::find(kNotText, key) == kNotText.end() &&
      std::ranges::all_of(key, [&](char c) { return is_letter(c) || (c >= '0' && c <= '9'); });
  return plain ? key : scalar(key);
}

void append_entries(std::string& out, const Json& container, std::size_t indent) {
  for (auto item = container.begin(); item != container.end(); ++item) {
    out.append(indent, ' ').append(container.is_object() ? key_text(item.key()) + ":" : "-");
    if (item->is_structured() && !item->empty()) {
      out += '\n';
      append_entries(out, *item, indent + 2);
    } else {
      out.append(" ").append(scalar(*item)).append("\n");
    }
  }
}

}  // namespace

std::string dump_yaml(const Json& mapping) {
  std::string out;
  append_entries(out, mapping, 0);
  return out;
}

}  // namespace stepscope
