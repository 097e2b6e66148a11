// Begins an attempt: picks its run, creates its files and writes its opening records.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "record/provenance.hpp"
#include "record/writer.hpp"
#include "stepscope/run.hpp"
#include "store/layout.hpp"
#include "system/launcher.hpp"

namespace stepscope::record {

/// The public options, and those that only adapters set.
struct AttemptOptions {
  RunOptions run{};
  /// Join this run, as a retry does.
  std::string run_id{};
  /// The number of the attempt, if ranks have agreed on one and it is free.
  int attempt = 0;
  /// Where this process stands in its job, if it is known better than the launcher's variables say.
  std::optional<system::Placement> placement{};
  /// False in a notebook or a shell, where the time before the run is not its start-up.
  bool is_script = true;
  bool allow_mapped_ring = true;
  Software software{};
};

struct Attempt {
  store::LogFile log;
  int world_size = 1;
  AttemptClock clock;
  std::shared_ptr<Writer> writer;
};

/// The run in `directory` that a resume from this step continues, if there is any.
std::optional<std::filesystem::path> run_to_resume(const std::filesystem::path& directory,
                                                   std::int64_t step);

/// Throws Error for a wrong option. A directory that cannot be written only warns.
Attempt begin_attempt(const std::filesystem::path& directory, const AttemptOptions& options);

}  // namespace stepscope::record
