// FLOP/s and model FLOPs utilisation (MFU). docs/flops.md defines them.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "store/flops_records.hpp"

namespace stepscope::store {
struct ProcessLog;
}

namespace stepscope::analyze {

struct Summary;

struct Flops {
  std::optional<double> total{};
  std::optional<double> per_second{};
  std::optional<double> mfu{};   ///< From 0 to 1.
  std::optional<double> peak{};  ///< FLOP/s of one device; the mean if they differ.
};

/// One device's figures for one of its steps, or for the sum of several.
Flops flops_of(const store::StepFigures& steps, const store::Processor& processor,
               std::int64_t ranks_per_batch);

class FlopsTally {
 public:
  /// Called for each process's log, by attempt and then by rank.
  void add(const store::ProcessLog& log);
  /// Fills in `summary.flops` and its gaps, once the rest of the figures are there.
  void finish(Summary& summary);

 private:
  /// Of the steps that have FLOPs.
  struct Attempt {
    double device_seconds = 0;
    int ranks = 0;
  };

  std::map<int, Attempt> attempts_;
  double flops_ = 0;
  double capacity_ = 0;  ///< What the devices could have done in those steps.
  std::int64_t steps_ = 0;
  std::int64_t unknown_steps_ = 0;
  std::string why_unknown_;
  std::optional<store::Processor> without_peak_;
};

}  // namespace stepscope::analyze
