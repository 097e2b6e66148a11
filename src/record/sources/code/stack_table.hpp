// Gives each stack a number, and writes what is new of it. Its memory is bounded.
#pragma once

#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "record/journal.hpp"
#include "record/sources/memory/address_map.hpp"

namespace stepscope::record {

struct Frame {
  std::string function;
  std::string file;
  std::int64_t line = 0;
  /// Tells places in the code apart, and is quicker to find than the rest; or 0. With a key that
  /// the table `knows`, the rest may be left empty.
  std::uint64_t key = 0;

  auto operator<=>(const Frame&) const = default;
};

class StackTable {
 public:
  explicit StackTable(Journal& journal) : journal_(journal) {}

  /// `frames` begin with the outermost. Once the table is full, this is the node of as many of
  /// them as it knows.
  std::uint32_t node_of(std::span<const Frame> frames);
  [[nodiscard]] bool knows(std::uint64_t key) const {
    return lines_by_key_.find(key) != memory::AddressMap::kAbsent;
  }

 private:
  std::optional<std::uint32_t> line_of(const Frame& frame);
  std::optional<std::uint32_t> line_by_text(const Frame& frame);
  std::optional<std::uint32_t> node_below(std::uint32_t caller, std::uint32_t line);

  Journal& journal_;
  std::unordered_map<std::size_t, std::uint32_t> lines_;    ///< By a 64-bit hash of the frame.
  std::unordered_map<std::uint64_t, std::uint32_t> nodes_;  ///< By the caller and the line.
  memory::AddressMap lines_by_key_;
  /// The line and node at each depth of the last stack. The next mostly begins the same way.
  std::vector<std::pair<std::uint32_t, std::uint32_t>> last_;
  bool is_full_ = false;
};

}  // namespace stepscope::record
