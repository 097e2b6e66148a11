#pragma once

namespace stepscope::store {
struct ProcessLog;
}

namespace stepscope::analyze {

struct Summary;

/// Goes into the Summary.
struct Flops {};

class FlopsTally {
 public:
  /// Called for each process's log, by attempt and then by rank.
  void add(const store::ProcessLog& log);
  /// Fills in `summary.flops` and its gaps, once the rest of the figures are there.
  void finish(Summary& summary);
};

}  // namespace stepscope::analyze
