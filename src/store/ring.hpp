// The ring between the threads that record and the thread that writes.
//
//   | RingHeader, one page | capacity bytes: stream offset n lies at n % capacity |
//
// A producer copies a whole record, then publishes `head`, which only grows. The writer frees
// space only after write() has returned, and each block in the file says which part of the stream
// it holds. So a reader that takes `head`, then the ring, then the file, finds every published
// record in one or the other, whether the process is running or was killed. The ring holds no
// "drained" cursor, since that would be stale after a kill between write() and its update.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "store/records.hpp"

namespace stepscope::store {

/// A Position that one thread updates in place. A reader may see it between two stores.
struct LivePosition {
  static constexpr std::size_t kMaxDimensions = 6;

  std::atomic<std::int64_t> step;
  std::atomic<std::int64_t> phase;
  std::atomic<std::int64_t> since_ns;
  std::atomic<std::int64_t> micro_batch;
  std::atomic<std::int64_t> dimensions;
  std::array<std::atomic<std::int64_t>, kMaxDimensions> batch_shape;

  void set_batch_shape(std::span<const std::int64_t> shape);
  [[nodiscard]] Position load() const;
};

struct RingHeader {
  std::array<char, 8> magic;
  std::uint64_t capacity;
  std::atomic<std::uint64_t> head;
  std::atomic<std::int64_t> dropped_records;
  LivePosition position;
};
static_assert(sizeof(RingHeader) == 120 && std::atomic<std::uint64_t>::is_always_lock_free);

class Ring {
 public:
  /// A ring in a new file at `path`, which outlives a kill. With an empty path, or if the file
  /// cannot be made in full, a ring in plain memory. `capacity` is a power of two.
  Ring(const std::filesystem::path& path, std::size_t capacity);
  Ring(const Ring&) = delete;
  Ring& operator=(const Ring&) = delete;
  ~Ring();

  /// Copies `bytes` to a stream offset. The caller has checked that there is room.
  void put(std::uint64_t offset, std::string_view bytes) {
    const std::size_t start = offset & (capacity_ - 1);
    const std::size_t first = std::min(bytes.size(), capacity_ - start);
    std::memcpy(data_ + start, bytes.begin(), first);
    if (first < bytes.size()) std::memcpy(data_, &bytes[first], bytes.size() - first);
  }

  /// The stream from `begin` to `end`, in two parts if it wraps.
  [[nodiscard]] std::pair<std::string_view, std::string_view> view(std::uint64_t begin,
                                                                   std::uint64_t end) const;

  /// Moves the file, if there is one.
  void rename(const std::filesystem::path& path);
  /// Deletes the file, once all that it holds is in the log.
  void remove_file() const;
  /// Gives back the memory and the disk space. A producer that comes late still writes harmlessly.
  void discard() const;

  [[nodiscard]] RingHeader& header() const { return *header_; }
  [[nodiscard]] std::size_t capacity() const { return capacity_; }
  [[nodiscard]] bool is_mapped() const { return is_mapped_; }

 private:
  mutable std::mutex path_mutex_;
  std::filesystem::path path_;
  bool is_mapped_ = true;
  std::size_t capacity_;
  RingHeader* header_ = nullptr;
  char* data_ = nullptr;
};

/// A copy of another process's ring. Take it before reading that process's log.
class RingSnapshot {
 public:
  /// Nothing if there is no such file, or it is not a ring.
  static std::optional<RingSnapshot> read(const std::filesystem::path& path);

  /// The stream from `offset` on; nothing if the ring no longer reaches back that far.
  [[nodiscard]] std::optional<std::vector<char>> stream_from(std::uint64_t offset) const;

  [[nodiscard]] const Position& position() const { return position_; }
  [[nodiscard]] std::int64_t dropped_records() const { return dropped_records_; }

 private:
  std::string data_;
  std::uint64_t capacity_ = 0;
  std::uint64_t head_ = 0;
  std::int64_t dropped_records_ = 0;
  Position position_;
};

}  // namespace stepscope::store
