// Reads the memory and the CPU time of data loaders' worker processes, once a second.
#pragma once

#include "record/recorder.hpp"
#include "system/worker.hpp"

namespace stepscope::record {

class LoaderWorkers : public Source {
 public:
  LoaderWorkers(AttemptClock clock, Journal& journal);

  void finish() override { worker_.stop(std::chrono::milliseconds(100)); }

 private:
  system::Worker worker_;
};

}  // namespace stepscope::record
