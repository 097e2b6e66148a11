#include "stepscope/recorded_run.hpp"

#include <algorithm>

#include "analyze/summary.hpp"
#include "export/summary_json.hpp"
#include "export/summary_text.hpp"
#include "export/units.hpp"
#include "store/blocks.hpp"
#include "store/layout.hpp"
#include "store/series.hpp"

namespace stepscope {

RecordedRun::RecordedRun(const std::filesystem::path& directory)
    : directory_(std::filesystem::absolute(store::find_run(directory))) {
  // Opening each log now refuses a foreign or newer file here, not at some later call.
  for (const store::LogFile& log : store::list_logs(directory_)) {
    const store::BlockReader checked(log.path);
  }
}

std::string RecordedRun::summary_json() const {
  return present::summary_json(analyze::summarize(directory_));
}

std::string RecordedRun::summary_text() const {
  return present::summary_text(analyze::summarize(directory_), /*color=*/false);
}

std::vector<std::string> RecordedRun::series_names(int rank) const {
  return store::read_series_names(directory_, rank);
}

Series RecordedRun::series(std::string_view name, int rank) const {
  if (std::optional<Series> series = store::read_series(directory_, name, rank)) {
    return std::move(*series);
  }
  constexpr std::size_t kNamesListed = 20;
  const std::vector<std::string> names = series_names(rank);
  std::string known = names.empty() ? "nothing was logged" : "choose from ";
  for (std::size_t i = 0; i < std::min(names.size(), kNamesListed); ++i) {
    known += (i > 0 ? ", " : "") + names[i];
  }
  if (names.size() > kNamesListed) known += ", ...";
  throw Error(present::printable("this run has no series '" + std::string(name) + "'; " + known));
}

}  // namespace stepscope
