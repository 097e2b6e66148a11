#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace stepscope {

/// Owns a file descriptor. Failures are left in errno: callers differ in what they may do about
/// one.
class File {
 public:
  File() = default;
  explicit File(int fd) : fd_(fd) {}
  File(File&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  File& operator=(File&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~File();

  static File open_to_read(const std::filesystem::path& path);
  /// Fails if the file exists.
  static File create(const std::filesystem::path& path, int flags, unsigned mode);

  /// Fills `out` from `offset` as far as the file goes, and returns how far. Nothing on an error.
  [[nodiscard]] std::optional<std::size_t> read(std::uint64_t offset, std::span<char> out) const;
  /// Replaces `out` with up to `size` bytes from `offset`.
  void read(std::uint64_t offset, std::size_t size, std::string& out) const;
  /// Takes what was written off the front of `bytes`. False if some is left.
  [[nodiscard]] bool write(std::string_view& bytes) const;

  /// Where the first byte from `offset` on lies that is not in a hole of a sparse file.
  [[nodiscard]] std::uint64_t data_from(std::uint64_t offset) const;

  [[nodiscard]] int fd() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

/// The system's words for an errno value.
std::string describe_errno(int error);

}  // namespace stepscope
