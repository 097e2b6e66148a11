#include "stepscope/recorded_run.hpp"

#include <algorithm>

#include "analyze/summary.hpp"
#include "base/units.hpp"
#include "export/summary_json.hpp"
#include "export/summary_text.hpp"
#include "store/blocks.hpp"
#include "store/layout.hpp"
#include "store/series.hpp"

namespace stepscope {

RecordedRun::RecordedRun(const std::filesystem::path& directory)
    : RecordedRun(gather({directory})) {}

RecordedRun RecordedRun::gather(const std::vector<std::filesystem::path>& directories) {
  if (directories.empty()) throw Error("no directory was given; name the one that holds the run");
  RecordedRun run;
  for (const std::filesystem::path& part : store::gather_run(directories).directories) {
    run.directories_.push_back(std::filesystem::absolute(part));
  }
  // Opening each log now refuses a foreign or newer file here, not at some later call.
  for (const store::LogFile& log : store::list_logs(run.directories_)) {
    const store::BlockReader checked(log.path);
  }
  return run;
}

std::string RecordedRun::summary_json() const {
  return present::summary_json(analyze::summarize(directories_));
}

std::string RecordedRun::summary_text() const {
  return present::summary_text(analyze::summarize(directories_), /*color=*/false);
}

std::vector<std::string> RecordedRun::series_names(int rank) const {
  return store::read_series_names(directories_, rank);
}

Series RecordedRun::series(std::string_view name, int rank) const {
  if (std::optional<Series> series = store::read_series(directories_, name, rank)) {
    return std::move(*series);
  }
  constexpr std::size_t kNamesListed = 20;
  const std::vector<std::string> names = series_names(rank);
  std::string known = names.empty() ? "nothing was logged" : "choose from ";
  for (std::size_t i = 0; i < std::min(names.size(), kNamesListed); ++i) {
    known += (i > 0 ? ", " : "") + names[i];
  }
  if (names.size() > kNamesListed) known += ", ...";
  throw Error(printable("this run has no series '" + std::string(name) + "'; " + known));
}

}  // namespace stepscope
