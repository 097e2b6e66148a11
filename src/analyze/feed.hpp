// Follows one rank of a run through its attempts, live or not, in bounded memory.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <vector>

#include "analyze/rows.hpp"
#include "store/layout.hpp"
#include "store/record_reader.hpp"

namespace stepscope::analyze {

class Feed {
 public:
  /// Passes over the first `skipped_rows`. Throws Error if the rank has no readable log.
  Feed(store::RunFiles run, int rank, std::uint64_t skipped_rows = 0);
  Feed(const Feed&) = delete;
  Feed& operator=(const Feed&) = delete;

  /// The next rows that are ready: up to `max_points` in all, and at least one if there is one.
  std::vector<Row> read(std::size_t max_points);
  /// The artifacts that reading has come past since the last call, skipped rows or not.
  std::vector<Artifact> take_artifacts() { return std::exchange(entries_.artifacts, {}); }

  /// How the rank's last attempt ended. `running` until then, and until every row has been read.
  [[nodiscard]] Status status() const;
  /// The size of the rank's logs now, and how much of that has been read.
  [[nodiscard]] std::uint64_t total_bytes() const;
  [[nodiscard]] std::uint64_t bytes_read() const;

 private:
  /// Reads one record, or ends or begins an attempt. False if there is nothing to do for now.
  bool advance();
  [[nodiscard]] std::optional<store::LogFile> next_log() const;

  struct Attempt {
    Attempt(const store::LogFile& file, Entries& out)
        : reader(store::RecordReader::following(file.path)), builder(file, out) {}

    store::RecordReader reader;
    RowBuilder builder;
    Status status = Status::running;
    bool is_read = false;
  };

  store::RunFiles run_;
  int rank_;
  std::uint64_t rows_to_skip_;
  std::uint64_t earlier_bytes_ = 0;
  Entries entries_;
  std::unique_ptr<Attempt> attempt_;
};

/// One rank's logs, by attempt. Throws Error if it has none.
std::vector<store::LogFile> logs_of(const store::RunFiles& run, int rank);

/// Only the notes that a log starts with: its `process` and `config_json`.
store::ProcessLog read_opening(const store::LogFile& file);

}  // namespace stepscope::analyze
