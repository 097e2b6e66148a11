// The words that recording and reading share. docs/metrics.md defines them.
#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string_view>

namespace stepscope {

/// A wrong option or an unreadable run. The message is one line: the cause and the remedy.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The built-in phases. The first five lie inside steps. The numbers are part of the file format.
enum class Phase : std::uint8_t {
  data,
  forward,
  backward,
  optimizer,
  other,
  startup,
  evaluation,
  checkpoint,
  shutdown,
};

/// What a block of memory is for. The numbers are part of the file format.
enum class Category : std::uint8_t {
  parameters,
  gradients,
  optimizer,
  activations,
  temporaries,
  other,
};

/// How an attempt stands, from best to worst.
enum class Status : std::uint8_t { finished, running, terminated, killed, failed };

/// The size of one batch. A count that is left empty is reported as unknown, not as zero.
struct TokenCounts {
  std::optional<std::int64_t> samples{};
  std::optional<std::int64_t> slots{};       ///< Input positions, padding included.
  std::optional<std::int64_t> real{};        ///< Input positions without padding.
  std::optional<std::int64_t> supervised{};  ///< Labels that reach the loss.
};

/// One value of a named series.
struct Metric {
  std::string_view name;
  double value;
};

/// The library's version, as "major.minor.patch".
std::string_view version();

}  // namespace stepscope
