#include "system/launcher.hpp"

#include <array>
#include <cstdlib>

#include "base/limits.hpp"
#include "system/text_file.hpp"

namespace stepscope::system {
namespace {

struct Variables {
  const char* rank;
  const char* local_rank;
  const char* world_size;
  bool is_scheduler = true;
};

// RANK comes first: under srun with torchrun, Slurm's variables number the launchers. Slurm's step
// variable, unlike SLURM_NTASKS, is not set in a batch script that starts one process itself.
constexpr std::array<Variables, 3> kLaunchers = {{
    {"RANK", "LOCAL_RANK", "WORLD_SIZE", false},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_SIZE"},
    {"SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS"},
}};

std::optional<int> number_in(const char* variable) {
  const char* text = std::getenv(variable);
  const std::optional<std::int64_t> number = leading_number(text != nullptr ? text : "");
  if (!number || *number < 0 || *number > kMaxWorldSize) return std::nullopt;
  return static_cast<int>(*number);
}

}  // namespace

Placement placement_from_environment() {
  for (const Variables& names : kLaunchers) {
    const std::optional<int> rank = number_in(names.rank);
    const std::optional<int> world_size = number_in(names.world_size);
    if (rank && world_size && *rank < *world_size) {
      return {*rank, number_in(names.local_rank).value_or(0), *world_size, names.is_scheduler};
    }
  }
  return {};
}

}  // namespace stepscope::system
