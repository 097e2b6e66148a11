// The records that FLOPs and MFU need. A step's own FLOPs are one of its figures.
#pragma once

#include <optional>
#include <string>

#include "store/records.hpp"

namespace stepscope::store {

/// What a process computes on, which decides its peak rate. A later one replaces an earlier one.
struct Processor {
  static constexpr auto kType = RecordType{22};
  std::string device{};     ///< As its driver names it.
  std::string precision{};  ///< Of its matrix products: a dtype, or "tfloat32". Empty if unknown.
  double given_peak = 0;    ///< The user's FLOP/s for one device; 0 if none was given.

  bool operator==(const Processor&) const = default;
};

/// Why the steps that have no FLOPs have none. A later one replaces an earlier one.
struct UnknownFlops {
  static constexpr auto kType = RecordType{23};
  std::string why{};
};

void encode(std::string& body, const Processor& record);
void encode(std::string& body, const UnknownFlops& record);
void decode(Cursor& body, Processor& record);
void decode(Cursor& body, UnknownFlops& record);

struct FlopsLog {
  Processor processor;
  UnknownFlops unknown;

  /// Takes a record if its type is one of this file's. False if it is, and is malformed.
  bool add(const RawRecord& raw);
};

}  // namespace stepscope::store
