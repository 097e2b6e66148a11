#pragma once

namespace stepscope::system {

struct Placement {
  int rank = 0;
  int local_rank = 0;
  int world_size = 1;
  /// A scheduler numbers the tasks that it starts, whether or not they work together.
  bool is_from_scheduler = false;
};

/// This process's place in its job, as torchrun, accelerate, DeepSpeed, Open MPI or srun gave it.
Placement placement_from_environment();

}  // namespace stepscope::system
