// A run's present state in Prometheus's text format, version 0.0.4.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "steps/live/feed.hpp"

namespace stepscope::present {

class PrometheusText {
 public:
  /// Throws Error if the run cannot be read.
  explicit PrometheusText(const steps::RunFiles& run);

  /// Reads what is new, and gives the whole text.
  std::string render();
  /// As of the last `render`.
  [[nodiscard]] bool is_running() const { return is_running_; }

 private:
  steps::RunFiles run_;
  steps::Feed feed_;  ///< Of the lowest rank.
  std::map<std::string, double> latest_;
  bool is_running_ = true;
};

/// Replaces `path` atomically, as node_exporter's textfile collector needs. With `follow`, does so
/// every few seconds until the run is over. Throws Error if it cannot.
void export_prometheus(const steps::RunFiles& run, const std::filesystem::path& path, bool follow);

}  // namespace stepscope::present
