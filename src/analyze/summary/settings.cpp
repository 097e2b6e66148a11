#include "analyze/summary/summary.hpp"
#include "base/json.hpp"
#include "base/limits.hpp"
#include "base/utf8.hpp"

namespace stepscope::analyze {
namespace {

using Texts = std::map<std::string, std::string>;

constexpr std::size_t kMaxPrefixBytes = 512;

void flatten(const Json& value, const std::string& key, Texts& settings) {
  if (!value.is_object()) {
    settings[key] = dump_json(value);
    return;
  }
  for (const auto& item : value.items()) {
    // Every setting under a key repeats it, so a very long one is cut.
    const std::string prefix(cut_text(key, kMaxPrefixBytes));
    flatten(item.value(), key.empty() ? item.key() : prefix + "." + item.key(), settings);
  }
}

}  // namespace

Texts settings_of(const Summary& summary) {
  Texts settings;
  if (const auto config = parse_json(summary.config_json, kMaxConfigDepth)) {
    flatten(*config, "", settings);
  }
  settings.emplace("world_size", std::to_string(summary.world_size));
  return settings;
}

}  // namespace stepscope::analyze
