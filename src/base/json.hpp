#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

namespace stepscope {

/// Keeps keys in the order given.
using Json = nlohmann::ordered_json;

/// Nothing if `text` is not JSON, is nested deeper than `max_depth`, or has over kMaxJsonValues.
std::optional<Json> parse_json(std::string_view text, int max_depth);

/// The object in a note. No note has a fraction, and a large one does not convert to an integer,
/// so each is read as null.
std::optional<Json> parse_note_json(std::string_view text);

/// Strict JSON: bytes that are not UTF-8 are replaced, and a number that is not finite is null.
std::string dump_json(const Json& json, int indent = -1);

template <class Value>
Json or_null(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

/// A member of something that may be unknown.
template <class Whole, class Member>
Json or_null(const std::optional<Whole>& whole, Member Whole::* member) {
  return whole ? Json((*whole).*member) : Json();
}

inline Json text_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

template <class Items, class Convert>
Json list_of(const Items& items, Convert convert) {
  Json list = Json::array();
  for (const auto& item : items) list.push_back(convert(item));
  return list;
}

}  // namespace stepscope
