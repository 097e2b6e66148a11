// Removes secrets from all text that a run keeps, before it is written.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace stepscope {

inline constexpr std::string_view kRedacted = "[redacted]";

/// Whether a setting holds a secret: `hub_token` and `apiKey` do, `max_tokens` and `eos_token` not.
bool is_secret_name(std::string_view name);

/// Hides the credentials of URLs, the values in `name=value` and `name: value` with a secret name,
/// and tokens known by their shape.
std::string redact_text(std::string_view text);

/// The same for an error message, which is also cut to a readable length.
std::string redact_message(std::string_view text);

/// The same for a command line, where a secret may also be the word after its flag.
std::vector<std::string> redact_arguments(std::vector<std::string> arguments);

/// The same for a JSON object, at any depth. Throws Error if it is none, or is past the limits.
std::string redact_config(std::string_view json);

}  // namespace stepscope
