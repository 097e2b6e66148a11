#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/file.hpp"

namespace stepscope::cli {

/// Throws Error if `path` is, or links to, a run's log, ring, config or tracker cursor.
void refuse_run_file(const std::filesystem::path& path);

/// Where a command's result goes. Throws Error if it cannot, so a full disk is not taken for
/// success.
class Output {
 public:
  /// Replaces the file at `path`. Without one, or with "-", it is stdout.
  explicit Output(const std::optional<std::string>& path);
  void write(std::string_view text) const;

 private:
  std::string name_;
  File file_;
};

/// Writes to stdout.
void print(std::string_view text);

/// Writes "stepscope: <message>" to stderr, as one line.
void print_error(std::string_view message);

}  // namespace stepscope::cli
