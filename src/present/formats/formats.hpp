// Runs and results in the formats that programs read. Each function throws Error if a run cannot be
// read. Keys and columns are a promise: add to them, and rename none.
#pragma once

#include <functional>
#include <span>
#include <string>

#include "analyze/compare/comparison.hpp"
#include "analyze/plan/plan.hpp"
#include "base/json.hpp"
#include "steps/live/tracker_rows.hpp"

namespace stepscope::present {

/// Takes a long output in small pieces, and passes it on in large ones.
class TextSink {
 public:
  explicit TextSink(std::function<void(std::string_view)> write) : write_(std::move(write)) {}

  void add(std::string_view text) {
    if (unwritten_.append(text).size() >= std::size_t{64} << 10) flush();
  }
  void flush() { write_(std::exchange(unwritten_, {})); }

 private:
  std::function<void(std::string_view)> write_;
  std::string unwritten_;
};

/// What `--json` prints for `show`, `compare` and `plan`.
std::string summary_json(const analyze::Summary& summary);
std::string comparison_json(const analyze::Comparison& comparison);
std::string plan_json(const analyze::Plan& plan);
/// The manifests, as the summary and the trackers have them.
Json artifacts_json(std::span<const steps::Artifact> artifacts);
/// Bytes by the name of their category, or null.
Json categories_json(const std::optional<steps::BytesByCategory>& bytes);
/// JSON has no NaN or infinity. Python's float() and pandas read the strings that stand for them.
Json number_json(double value);

/// A row for each step of each rank and attempt. docs/export.md lists the columns.
void write_steps_csv(const steps::RunFiles& run, TextSink& out);
void write_steps_jsonl(const steps::RunFiles& run, TextSink& out);

/// The Trace Event JSON format, which Perfetto and Chrome open: a process for each rank, with steps
/// and phases as slices and memory as counters.
void write_perfetto(const steps::RunFiles& run, TextSink& out);

/// fm-training-estimator's data, version 3: its header, and a row for each run.
std::string estimator_csv(std::span<const steps::RunFiles> runs);

/// A scanned step in the form of HFResourceScanner's JSON. docs/transformers.md gives its keys.
struct Scan {
  std::int64_t step = 0;
  std::string json;
};

/// Rank 0's scanned step nearest to `wanted`, or its first, in the last attempt that has one.
std::optional<Scan> scan_nearest(const steps::RunFiles& run, std::optional<std::int64_t> wanted);

/// Trackers' rows as lines of JSON, and as lines of text that each start with `prefix`.
std::string json_lines(std::span<const steps::TrackerRow> rows);
std::string text_lines(std::span<const steps::TrackerRow> rows, std::string_view prefix);

}  // namespace stepscope::present
