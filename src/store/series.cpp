#include "store/series.hpp"

#include <algorithm>
#include <unordered_set>

#include "base/limits.hpp"
#include "store/layout.hpp"
#include "store/record_reader.hpp"

namespace stepscope::store {
namespace {

std::vector<LogFile> logs_of_rank(const RunFiles& run, int rank) {
  std::vector<LogFile> logs = list_logs(run);
  std::erase_if(logs, [rank](const LogFile& log) { return log.rank != rank; });
  if (logs.empty()) {
    throw Error("rank " + std::to_string(rank) + " recorded nothing in '" +
                run.directory().string() + "'; the summary's `ranks` lists those that did");
  }
  return logs;
}

/// What a reader keeps of each series group. Writers number groups from zero, so this is an array.
template <class Entry>
class ByGroup {
 public:
  void set(std::uint32_t id, Entry entry) {
    if (id >= kMaxSeriesGroups || (id >= entries_.size() && entry.empty())) return;
    if (id >= entries_.size()) entries_.resize(id + 1);
    entries_[id] = std::move(entry);
  }
  [[nodiscard]] const Entry& of(std::uint64_t id) const {
    return id < entries_.size() ? entries_[id] : none_;
  }

 private:
  std::vector<Entry> entries_;
  Entry none_;
};

std::optional<SeriesGroup> group_in(const RawRecord& raw) {
  return raw.is<SeriesGroup>() ? raw.as<SeriesGroup>() : std::nullopt;
}

/// Growing by doubling would copy a long series many times over, which costs more than reading it.
void reserve_for_the_rest(Series& series, const LogFile& file, std::uint64_t bytes_read) {
  std::error_code error;
  const std::uintmax_t file_bytes = std::filesystem::file_size(file.path, error);
  const std::uintmax_t growth = std::clamp<std::uintmax_t>(file_bytes / bytes_read + 1, 2, 64);
  const std::size_t points = std::max<std::size_t>(series.steps.size() * growth, 256);
  series.steps.reserve(points);
  series.values.reserve(points);
}

/// False if the file has no such name.
bool append_points(const LogFile& file, std::string_view name, Series& series) {
  ByGroup<std::vector<std::size_t>> columns_by_group;
  bool found = false;
  RecordReader reader(file.path);
  while (const std::optional<RawRecord> raw = reader.next()) {
    if (raw->is<Values>()) {
      // Decoded here, so that only the first field of another group's record is read.
      Cursor body(raw->body);
      const std::vector<std::size_t>& columns = columns_by_group.of(body.varint());
      if (columns.empty()) continue;
      const Values values{0, body.integer(), body.integer(), body.rest()};
      for (const std::size_t column : columns) {
        if (column >= values.size()) break;
        if (series.steps.size() == series.steps.capacity()) {
          reserve_for_the_rest(series, file, reader.bytes_read());
        }
        series.steps.push_back(values.step);
        series.values.push_back(values.at(column));
      }
    } else if (const std::optional<SeriesGroup> group = group_in(*raw)) {
      std::vector<std::size_t> columns;
      for (std::size_t column = 0; column < group->names.size(); ++column) {
        if (group->names[column] == name) columns.push_back(column);
      }
      found |= !columns.empty();
      columns_by_group.set(group->id, std::move(columns));
    }
  }
  return found;
}

}  // namespace

void for_each_point(const LogFile& file,
                    const std::function<void(const std::string& name, const Point&)>& visit) {
  ByGroup<std::vector<std::string>> names_by_group;
  RecordReader reader(file.path);
  while (const std::optional<RawRecord> raw = reader.next()) {
    if (const auto values = raw->is<Values>() ? raw->as<Values>() : std::nullopt) {
      const std::vector<std::string>& names = names_by_group.of(values->group);
      for (std::size_t column = 0; column < std::min(names.size(), values->size()); ++column) {
        visit(names[column], {values->step, values->time_ns(), values->at(column)});
      }
    } else if (std::optional<SeriesGroup> group = group_in(*raw)) {
      names_by_group.set(group->id, std::move(group->names));
    }
  }
}

std::vector<std::string> read_series_names(const RunFiles& run, int rank) {
  return read_series_names(logs_of_rank(run, rank));
}

std::vector<std::string> read_series_names(const std::vector<LogFile>& files) {
  std::vector<std::string> names;
  std::unordered_set<std::string> seen;
  for (const LogFile& file : files) {
    RecordReader reader(file.path);
    while (const std::optional<RawRecord> raw = reader.next()) {
      const std::optional<SeriesGroup> group = group_in(*raw);
      if (!group) continue;
      for (const std::string& name : group->names) {
        if (seen.insert(name).second) names.push_back(name);
      }
    }
  }
  return names;
}

std::optional<Series> read_series(const RunFiles& run, std::string_view name, int rank) {
  Series series;
  bool found = false;
  for (const LogFile& file : logs_of_rank(run, rank)) found |= append_points(file, name, series);
  if (!found) return std::nullopt;
  return series;
}

}  // namespace stepscope::store
