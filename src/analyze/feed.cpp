#include "analyze/feed.hpp"

#include <chrono>

#include "analyze/status.hpp"

namespace stepscope::analyze {

std::vector<store::LogFile> logs_of(const store::RunFiles& run, int rank) {
  std::vector<store::LogFile> logs = store::list_logs(run);
  std::erase_if(logs, [rank](const store::LogFile& log) { return log.rank != rank; });
  if (logs.empty()) {
    throw Error("rank " + std::to_string(rank) + " has no log in '" + run.directory().string() +
                "'; the summary's `ranks` lists those that do");
  }
  return logs;
}

Feed::Feed(store::RunFiles run, int rank, std::uint64_t skipped_rows)
    : run_(std::move(run)),
      rank_(rank),
      rows_to_skip_(skipped_rows),
      attempt_(std::make_unique<Attempt>(logs_of(run_, rank).front(), entries_)) {}

std::optional<store::LogFile> Feed::next_log() const {
  for (const store::LogFile& log : logs_of(run_, rank_)) {
    if (log.attempt > attempt_->builder.log().process.attempt) return log;
  }
  return std::nullopt;
}

bool Feed::advance() {
  Attempt& attempt = *attempt_;
  if (attempt.is_read) {
    const std::optional<store::LogFile> next = next_log();
    if (!next) return false;
    earlier_bytes_ += attempt.reader.bytes_read();
    attempt_ = std::make_unique<Attempt>(*next, entries_);
  } else if (const std::optional<store::RawRecord> raw = attempt.reader.next()) {
    attempt.builder.add(*raw);
  } else if (attempt.status != Status::running) {
    // The end record may have been in the ring, or written just before the process was looked for.
    if (const auto& end = attempt.builder.log().end) attempt.status = end->status;
    attempt.builder.finish();
    attempt.is_read = true;
  } else {
    const auto now = std::chrono::system_clock::now().time_since_epoch();
    attempt.status = status_of(attempt.builder.log(), now / std::chrono::nanoseconds(1));
    if (attempt.status == Status::running && next_log()) attempt.status = Status::killed;
    if (attempt.status == Status::running) return false;
    attempt.reader.stop_following();
  }
  return true;
}

std::vector<Row> Feed::read(std::size_t max_points) {
  std::vector<Row> rows;
  std::size_t points = 0;
  while (!entries_.rows.empty() || advance()) {
    if (entries_.rows.empty()) continue;
    if (rows_to_skip_ > 0) {
      --rows_to_skip_;
    } else {
      points += entries_.rows.front().points.size();
      if (points > max_points && !rows.empty()) break;
      rows.push_back(std::move(entries_.rows.front()));
    }
    entries_.rows.pop_front();
  }
  return rows;
}

Status Feed::status() const {
  return attempt_->is_read && entries_.rows.empty() ? attempt_->status : Status::running;
}

std::uint64_t Feed::total_bytes() const {
  std::uint64_t bytes = 0;
  for (const store::LogFile& log : logs_of(run_, rank_)) {
    std::error_code error;
    const std::uintmax_t size = std::filesystem::file_size(log.path, error);
    if (!error) bytes += size;
  }
  return bytes;
}

std::uint64_t Feed::bytes_read() const { return earlier_bytes_ + attempt_->reader.bytes_read(); }

store::ProcessLog read_opening(const store::LogFile& file) {
  Entries unused;
  RowBuilder builder(file, unused);
  store::RecordReader reader = store::RecordReader::following(file.path);
  for (auto raw = reader.next(); raw && raw->is<store::Note>(); raw = reader.next()) {
    builder.add(*raw);
  }
  return builder.log();
}

}  // namespace stepscope::analyze
