// Counts the times that any tensor's `requires_grad` changes, by patching torch's imports of the
// one function that sets it. While the count stands still, no parameter has to be asked.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "record/source.hpp"

namespace stepscope::record {

/// Made and stopped by one thread at a time. Several may be open at once.
class TrainableTap : public Source {
 public:
  static constexpr std::size_t kMostLibraries = 2;

  explicit TrainableTap(const std::vector<std::string>& libraries);
  ~TrainableTap() override { TrainableTap::stop(); }

  /// It never moves if no library could be patched.
  static std::uint64_t changes();

  void stop() override;

 private:
  bool is_open_ = true;
};

}  // namespace stepscope::record
