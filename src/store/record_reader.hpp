// Reads one process's records in order: those in its log, then those still in its ring.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "store/blocks.hpp"
#include "store/records.hpp"
#include "store/ring.hpp"

namespace stepscope::store {

class RecordReader {
 public:
  /// Throws Error if the file is unreadable, is not a log, or has a newer format.
  explicit RecordReader(const std::filesystem::path& log_path);

  /// The next record, valid until the one after it.
  std::optional<RawRecord> next() {
    do {
      if (auto record = take_record(records_)) return record;
    } while (refill());
    return std::nullopt;
  }

  /// Complete once `next` has returned nothing.
  [[nodiscard]] Damage damage() const;
  [[nodiscard]] const std::optional<RingSnapshot>& ring() const { return ring_; }

 private:
  bool refill();

  std::optional<RingSnapshot> ring_;  // Declared first: it must be read before the log.
  BlockReader blocks_;
  std::string_view records_;
  std::string ring_records_;
  std::optional<std::uint64_t> torn_block_end_;  ///< Its stream offset where the file ends.
  std::uint64_t malformed_records_ = 0;
  bool log_is_read_ = false;
  bool ring_mends_tail_ = false;
};

}  // namespace stepscope::store
