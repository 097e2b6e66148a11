#include "analyze/settings.hpp"

#include "store/json.hpp"
#include "store/limits.hpp"
#include "store/utf8.hpp"

namespace stepscope::analyze {
namespace {

constexpr std::size_t kMaxPrefixBytes = 512;

void flatten(const store::Json& value, const std::string& key, Settings& settings) {
  if (!value.is_object()) {
    settings[key] = store::dump_json(value);
    return;
  }
  for (const auto& item : value.items()) {
    // Every setting under a key repeats it, so a very long one is cut.
    const std::string prefix(store::cut_text(key, kMaxPrefixBytes));
    flatten(item.value(), key.empty() ? item.key() : prefix + "." + item.key(), settings);
  }
}

}  // namespace

Settings settings_of(const Summary& summary) {
  Settings settings;
  if (const auto config = store::parse_json(summary.config_json, store::kMaxConfigDepth)) {
    flatten(*config, "", settings);
  }
  settings.emplace("world_size", std::to_string(summary.world_size));
  return settings;
}

}  // namespace stepscope::analyze
