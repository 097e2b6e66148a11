#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

namespace stepscope::store {

/// Keeps keys in the order given.
using Json = nlohmann::ordered_json;

/// Nothing if `text` is not JSON, or is nested deeper than `max_depth`.
std::optional<Json> parse_json(std::string_view text, int max_depth);

/// Strict JSON: bytes that are not UTF-8 are replaced, and a number that is not finite is null.
std::string dump_json(const Json& json, int indent = -1);

}  // namespace stepscope::store
