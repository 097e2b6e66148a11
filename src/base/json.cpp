#include "base/json.hpp"

#include <algorithm>
#include <map>
#include <vector>

#include "base/limits.hpp"

namespace stepscope {
namespace {

/// Builds a value from the parser's events. The library's own builder has no limits, and searches
/// an object for each key that it adds, which takes minutes for a large vocabulary.
class Builder {
 public:
  explicit Builder(int max_depth) : max_depth_(static_cast<std::size_t>(max_depth)) {}

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(std::int64_t value) { return add(value); }
  bool number_unsigned(std::uint64_t value) { return add(value); }
  bool number_float(double value, const std::string& /*text*/) { return add(value); }
  bool string(std::string& value) { return add(std::move(value)); }
  static bool binary(Json::binary_t& /*value*/) { return false; }
  bool key(std::string& name) {
    open_.back().keys.push_back(std::move(name));
    return true;
  }
  bool start_array(std::size_t /*size*/) { return open(); }
  bool start_object(std::size_t /*size*/) { return open(); }
  bool end_array() { return add(Json(close().values)); }
  bool end_object() { return add(object_of(close())); }
  static bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                          const Json::exception& /*error*/) {
    return false;
  }

  Json take() { return std::move(open_.front().values.front()); }

 private:
  struct Container {
    std::vector<std::string> keys;
    Json::array_t values;
  };

  /// A key that is repeated keeps its first place and its last value, as in Python.
  static Json object_of(Container members) {
    Json::object_t object;
    object.reserve(members.keys.size());
    std::map<std::string_view, Json*> places;
    for (std::size_t i = 0; i < members.keys.size(); ++i) {
      Json*& place = places[members.keys[i]];
      if (place == nullptr) {
        object.emplace_back(members.keys[i], nullptr);
        place = &object.back().second;
      }
      *place = std::move(members.values[i]);
    }
    return object;
  }

  // Depth is limited because copying and printing a value recurse once for each level.
  bool open() {
    open_.emplace_back();
    return open_.size() <= max_depth_ + 1;
  }
  Container close() {
    Container closed = std::move(open_.back());
    open_.pop_back();
    return closed;
  }
  bool add(Json value) {
    open_.back().values.push_back(std::move(value));
    return ++values_ <= kMaxJsonValues;
  }

  std::size_t max_depth_;
  std::size_t values_ = 0;
  std::vector<Container> open_ = std::vector<Container>(1);  ///< The first holds the whole value.
};

void drop_fractions(Json& json) {
  if (json.is_number_float()) json = nullptr;
  if (json.is_structured()) std::for_each(json.begin(), json.end(), drop_fractions);
}

}  // namespace

std::optional<Json> parse_note_json(std::string_view text) {
  std::optional<Json> json = parse_json(text, kMaxConfigDepth);
  if (!json || !json->is_object()) return std::nullopt;
  drop_fractions(*json);
  return json;
}

std::optional<Json> parse_json(std::string_view text, int max_depth) {
  Builder builder(max_depth);
  if (!Json::sax_parse(text, &builder)) return std::nullopt;
  return std::make_optional(builder.take());
}

std::string dump_json(const Json& json, int indent) {
  return json.dump(indent, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

}  // namespace stepscope
