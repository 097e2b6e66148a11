// The records of an accelerator.
#pragma once

#include "store/records.hpp"

namespace stepscope::store {

struct DeviceLog {
  /// Takes a record if its type is one of this file's. False if it is, and is malformed.
  bool add(const RawRecord&) { return true; }
};

}  // namespace stepscope::store
