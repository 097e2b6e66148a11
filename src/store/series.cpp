#include "store/series.hpp"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "store/layout.hpp"
#include "store/record_reader.hpp"

namespace stepscope::store {
namespace {

std::vector<LogFile> logs_of_rank(const std::filesystem::path& run, int rank) {
  std::vector<LogFile> logs = list_logs(run);
  std::erase_if(logs, [rank](const LogFile& log) { return log.rank != rank; });
  if (logs.empty()) {
    throw Error("rank " + std::to_string(rank) + " recorded nothing in '" + run.string() +
                "'; the summary's `ranks` lists those that did");
  }
  return logs;
}

/// False if the file has no such name.
bool append_points(const LogFile& file, std::string_view name, Series& series) {
  std::unordered_multimap<std::uint32_t, std::size_t> columns_by_group;
  RecordReader reader(file.path);
  while (const std::optional<RawRecord> raw = reader.next()) {
    if (const auto values = raw->is<Values>() ? raw->as<Values>() : std::nullopt) {
      auto [column, end] = columns_by_group.equal_range(values->group);
      for (; column != end; ++column) {
        if (column->second >= values->size()) continue;
        series.steps.push_back(values->step);
        series.values.push_back(values->at(column->second));
      }
    } else if (const auto group = raw->is<SeriesGroup>() ? raw->as<SeriesGroup>() : std::nullopt) {
      columns_by_group.erase(group->id);
      for (std::size_t column = 0; column < group->names.size(); ++column) {
        if (group->names[column] == name) columns_by_group.emplace(group->id, column);
      }
    }
  }
  return !columns_by_group.empty();
}

}  // namespace

void for_each_point(const LogFile& file,
                    const std::function<void(const std::string& name, const Point&)>& visit) {
  std::unordered_map<std::uint32_t, std::vector<std::string>> groups;
  RecordReader reader(file.path);
  while (const std::optional<RawRecord> raw = reader.next()) {
    if (const auto values = raw->is<Values>() ? raw->as<Values>() : std::nullopt) {
      const std::vector<std::string>& names = groups[values->group];
      for (std::size_t column = 0; column < std::min(names.size(), values->size()); ++column) {
        visit(names[column], {values->step, values->time_ns(), values->at(column)});
      }
    } else if (auto group = raw->is<SeriesGroup>() ? raw->as<SeriesGroup>() : std::nullopt) {
      groups[group->id] = std::move(group->names);
    }
  }
}

std::vector<std::string> read_series_names(const std::filesystem::path& run, int rank) {
  return read_series_names(logs_of_rank(run, rank));
}

std::vector<std::string> read_series_names(const std::vector<LogFile>& files) {
  std::vector<std::string> names;
  std::unordered_set<std::string> seen;
  for (const LogFile& file : files) {
    RecordReader reader(file.path);
    while (const std::optional<RawRecord> raw = reader.next()) {
      const auto group = raw->is<SeriesGroup>() ? raw->as<SeriesGroup>() : std::nullopt;
      if (!group) continue;
      for (const std::string& name : group->names) {
        if (seen.insert(name).second) names.push_back(name);
      }
    }
  }
  return names;
}

std::optional<Series> read_series(const std::filesystem::path& run, std::string_view name,
                                  int rank) {
  Series series;
  bool found = false;
  for (const LogFile& file : logs_of_rank(run, rank)) found |= append_points(file, name, series);
  if (!found) return std::nullopt;
  return series;
}

}  // namespace stepscope::store
