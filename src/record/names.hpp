// Gives ids to the names of series and phases, and records each name once.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>

#include "record/journal.hpp"

namespace stepscope::record {

class SeriesNames {
 public:
  explicit SeriesNames(Journal& journal) : journal_(journal) {}

  /// The id for these names, logged together in this order. Nothing if they cannot have one: then
  /// the caller tries each name alone, and a name that is refused alone is a fault.
  std::optional<std::uint32_t> group(std::span<const std::string_view> names);

 private:
  bool admit(std::span<const std::string_view> names);

  Journal& journal_;
  std::mutex mutex_;
  std::string key_;
  std::unordered_map<std::string, std::uint32_t> groups_;
  std::unordered_set<std::string> series_;
  std::size_t combination_bytes_ = 0;
};

class PhaseNames {
 public:
  explicit PhaseNames(Journal& journal) : journal_(journal) {}

  /// A name that cannot be kept is a fault, and its time goes to `other`. A name's first use
  /// decides whether it lies inside steps.
  store::PhaseId id(std::string_view name, bool in_step);

 private:
  Journal& journal_;
  std::map<std::string, store::PhaseId, std::less<>> ids_;
};

}  // namespace stepscope::record
