#include "base/secrets.hpp"

#include <algorithm>
#include <array>
#include <initializer_list>
#include <optional>

#include "base/json.hpp"
#include "base/limits.hpp"
#include "base/utf8.hpp"
#include "stepscope/types.hpp"

namespace stepscope {
namespace {

constexpr std::size_t kNone = std::string_view::npos;
constexpr std::size_t kMaxMessageBytes = 2000;

// Not <cctype>, whose answers depend on the locale.
bool is_upper(char c) { return c >= 'A' && c <= 'Z'; }
bool is_lower(char c) { return c >= 'a' && c <= 'z'; }
bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_letter(char c) { return is_upper(c) || is_lower(c); }
bool is_name_char(char c) { return is_letter(c) || is_digit(c) || c == '_' || c == '-'; }

bool is_one_of(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

/// "hubToken", "HUB_TOKEN" and "--hub-token2" all give {"hub", "token"}.
std::vector<std::string> words_of(std::string_view name) {
  std::vector<std::string> words;
  char before = ' ';
  for (const char c : name) {
    if (is_letter(c)) {
      if (!is_letter(before) || (is_upper(c) && is_lower(before))) words.emplace_back();
      words.back() += is_upper(c) ? static_cast<char>(c - 'A' + 'a') : c;
    }
    before = c;
  }
  return words;
}

/// Words that, before "token", speak of a vocabulary or of a rate and not of a credential.
bool is_vocabulary_word(std::string_view word) {
  return is_one_of(
      word,
      {"eos",    "bos",    "pad",     "unk",         "sep",      "cls",       "mask",    "eot",
       "eom",    "eod",    "eog",     "boi",         "eoi",      "boa",       "eoa",     "start",
       "end",    "stop",   "special", "image",       "video",    "audio",     "vision",  "prefix",
       "suffix", "middle", "fill",    "per",         "next",     "first",     "last",    "new",
       "max",    "min",    "num",     "placeholder", "sentinel", "delimiter", "padding", "blank"});
}

/// Such as "<|im_end|>" or "[SEP]".
bool looks_like_vocabulary(std::string_view value) {
  return (value.starts_with('<') && value.ends_with('>')) ||
         (value.starts_with('[') && value.ends_with(']'));
}

bool has_token_shape(std::string_view word) {
  constexpr std::size_t kShortestBody = 20;
  constexpr std::array<std::string_view, 11> kPrefixes = {
      "hf_",    "api_org_", "ghp_",  "gho_",  "ghs_",     "github_pat_",
      "glpat-", "sk-",      "xoxb-", "xoxp-", "wandb_v1_"};
  // Mixed case tells a token from a name such as hf_resource_scanner_output.
  return std::ranges::any_of(kPrefixes, [word](std::string_view prefix) {
    return word.starts_with(prefix) && word.size() >= prefix.size() + kShortestBody &&
           (std::ranges::any_of(word, is_upper) ||
            word.find_first_of("_-", prefix.size()) == kNone);
  });
}

struct Range {
  std::size_t begin;
  std::size_t end;
};

std::size_t first_of(std::string_view text, std::string_view stops, std::size_t from) {
  return std::min(text.find_first_of(stops, from), text.size());
}

std::size_t first_not_of(std::string_view text, std::string_view skipped, std::size_t from) {
  return std::min(text.find_first_not_of(skipped, from), text.size());
}

/// The credentials of a URL whose authority starts at `from`. A lone user name may be a token.
std::optional<Range> credentials_at(std::string_view text, std::size_t from) {
  constexpr std::size_t kLongest = 4096;
  const std::string_view near = text.substr(from, kLongest);
  const std::string_view url = near.substr(0, near.find_first_of(" \t\n\"'"));
  const std::string_view authority = url.substr(0, url.find('/'));
  std::size_t at = authority.rfind('@');
  // A password may hold an unescaped '/'. It shows as a "port" that is not a number.
  const std::size_t colon = authority.rfind(':');
  if (at == kNone && colon != kNone &&
      !std::ranges::all_of(authority.substr(colon + 1), is_digit)) {
    at = url.find('@');
  }
  return at == kNone ? std::nullopt : std::optional(Range{from, from + at});
}

/// The value after a secret name: `=x`, `: x`, `": "x y"`, or ` x` if the name is a flag.
std::optional<Range> value_after(std::string_view text, std::size_t name_end, bool is_flag) {
  const std::size_t sign = first_not_of(text, "\"'\\ ", name_end);
  if (sign == text.size()) return std::nullopt;
  const bool has_sign = text[sign] == '=' || text[sign] == ':';
  if (!has_sign && !(is_flag && text[name_end] == ' ' && text[sign] != '-')) return std::nullopt;
  std::size_t begin = first_not_of(text, " \\", has_sign ? sign + 1 : name_end);
  if (begin < text.size() && (text[begin] == '"' || text[begin] == '\'')) {
    return Range{begin + 1, first_of(text, text.substr(begin, 1), begin + 1)};
  }
  for (const std::string_view scheme : {"Bearer ", "Basic ", "Token "}) {
    if (text.substr(begin).starts_with(scheme)) begin += scheme.size();
  }
  return Range{begin, first_of(text, " \t\n&,}\"'", begin)};
}

/// The secret that the word at `word` is, or introduces.
std::optional<Range> secret_at(std::string_view text, Range word) {
  const std::string_view name = text.substr(word.begin, word.end - word.begin);
  if (has_token_shape(name)) return word;
  if (text.substr(word.end).starts_with("://")) return credentials_at(text, word.end + 3);
  if (name == "Bearer") return value_after(text, word.end, /*is_flag=*/true);
  const bool in_query =
      word.begin > 0 && (text[word.begin - 1] == '?' || text[word.begin - 1] == '&');
  const bool signs_url = in_query && (is_one_of(name, {"key", "sig", "signature", "code"}) ||
                                      name.ends_with("Signature"));
  if (!signs_url && !is_secret_name(name)) return std::nullopt;
  return value_after(text, word.end, name.starts_with("--"));
}

/// Whether an argument is a secret flag alone, so that the next argument is its value.
bool is_secret_flag(std::string_view argument) {
  return argument.starts_with('-') && argument.find_first_of("= ") == kNone &&
         is_secret_name(argument);
}

void redact(Json& json, bool is_secret) {
  if (json.is_object()) {
    // Rebuilt by appending, since a key may hold a secret too and insertion searches linearly.
    Json::object_t redacted;
    redacted.reserve(json.size());
    for (auto& [key, value] : json.get_ref<Json::object_t&>()) {
      // A number under a name that ends in "token" is an id or a count.
      const bool is_count = value.is_number() && key.ends_with("token");
      redact(value, is_secret || (is_secret_name(key) && !is_count));
      redacted.emplace_back(redact_text(key), std::move(value));
    }
    json = std::move(redacted);
  } else if (json.is_array()) {
    bool follows_flag = false;
    for (Json& item : json) {
      const std::string text = item.is_string() ? item.get<std::string>() : "";
      redact(item, is_secret || (follows_flag && !text.starts_with("--")));
      follows_flag = is_secret_flag(text);
    }
  } else if (json.is_string()) {
    const auto& text = json.get_ref<const std::string&>();
    const bool hide = is_secret && !text.empty() && !looks_like_vocabulary(text);
    json = hide ? std::string(kRedacted) : redact_text(text);
  } else if (json.is_number() && is_secret) {
    json = kRedacted;
  }
}

}  // namespace

bool is_secret_name(std::string_view name) {
  const std::vector<std::string> words = words_of(name);
  if (words.empty()) return false;
  const std::string_view last = words.back();
  const std::string_view before = words.size() > 1 ? std::string_view(words[words.size() - 2]) : "";
  if (last == "token") return !is_vocabulary_word(before);
  if (last == "key" || last == "keys") {
    return is_one_of(before, {"api", "access", "secret", "private", "account", "license", "ssh",
                              "auth", "signing", "encryption", "wandb", "openai", "hf", "app"});
  }
  if (last == "string") return before == "connection";
  if (last == "pass") return is_one_of(before, {"db", "smtp", "user", "proxy", "admin"});
  if (last == "tokens") return is_one_of(before, {"api", "access", "auth"});
  const auto names_secret = [](std::string_view word) {
    return word.ends_with("password") || word.ends_with("secret") || word.ends_with("apikey") ||
           is_one_of(word, {"passwd", "passphrase", "passwords", "secrets", "credential",
                            "credentials", "authorization", "accesskey", "accesstoken", "apitoken",
                            "authtoken", "hftoken"});
  };
  return is_one_of(last, {"auth", "cookie", "pwd"}) || std::ranges::any_of(words, names_secret);
}

std::string redact_text(std::string_view text) {
  std::string out;
  std::size_t copied = 0;
  for (std::size_t position = 0; position < text.size();) {
    Range word{position, position};
    while (word.end < text.size() && is_name_char(text[word.end])) ++word.end;
    position = std::max(word.end, position + 1);
    const std::optional<Range> secret =
        word.end > word.begin ? secret_at(text, word) : std::nullopt;
    if (!secret || secret->begin == secret->end) continue;
    out.append(text.substr(copied, secret->begin - copied)).append(kRedacted);
    position = copied = secret->end;
  }
  return out.append(text.substr(copied));
}

std::string redact_message(std::string_view text) {
  return std::string(cut_text(redact_text(text), kMaxMessageBytes));
}

std::vector<std::string> redact_arguments(std::vector<std::string> arguments) {
  bool follows_flag = false;
  for (std::string& argument : arguments) {
    const bool is_value = follows_flag && !argument.starts_with("--");
    follows_flag = !is_value && is_secret_flag(argument);
    // In one argument, all after `name=` is the value, spaces and commas too.
    const std::string name = argument.substr(0, argument.find('='));
    if (is_value) {
      argument = kRedacted;
    } else if (name.size() < argument.size() && name.find_first_of(" :/") == kNone &&
               is_secret_name(name)) {
      argument = name + "=" + std::string(kRedacted);
    } else {
      argument = redact_text(argument);
    }
  }
  return arguments;
}

std::string redact_config(std::string_view json) {
  if (json.size() > kMaxConfigBytes) {
    throw Error("config is over " + std::to_string(kMaxConfigBytes >> 20) +
                " MiB as JSON; keep data out of it");
  }
  std::optional<Json> config = parse_json(json, kMaxConfigDepth);
  if (!config || !config->is_object()) {
    throw Error("config is not a JSON object of at most " + std::to_string(kMaxConfigDepth) +
                " levels; pass a mapping of names to settings");
  }
  redact(*config, /*is_secret=*/false);
  return dump_json(*config);
}

}  // namespace stepscope
