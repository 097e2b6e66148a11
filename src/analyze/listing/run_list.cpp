#include "analyze/listing/run_list.hpp"

#include <algorithm>
#include <atomic>
#include <future>
#include <set>
#include <thread>

#include "base/limits.hpp"
#include "store/run_search.hpp"

namespace stepscope::analyze {
namespace {

constexpr std::array kOwnKeys = {"run_id",
                                 "name",
                                 "status",
                                 "directory",
                                 "started",
                                 "steps",
                                 "step_s",
                                 "tokens_per_second",
                                 "samples_per_second",
                                 "mfu",
                                 "peak_bytes",
                                 "finding",
                                 "damage"};

std::string damage_of(const Summary& summary) {
  for (const store::GapNote& gap : summary.gaps) {
    // The log of a live run ends wherever its writer has got to.
    const bool is_torn = gap.what == "records.torn" && summary.status != Status::running;
    if (is_torn || gap.what == "records.damaged") return gap.why;
  }
  return summary.attempts.front().start_wall_ns > 0 ? "" : "the log lacks its opening record";
}

ListedRun read_listed(const store::RunFiles& files) {
  try {
    return listed(files, summarize(files));
  } catch (const Error& error) {
    return {files,
            0,
            {{"run_id", store::id_of_run(files.directory())},
             {"status", "damaged"},
             {"directory", files.directory().native()},
             {"damage", error.what()}}};
  }
}

/// A run that has lost its configuration says nothing about which settings differ.
void add_settings(RunList& list, const std::vector<ListedRun>& runs) {
  std::map<std::string_view, std::vector<const std::string*>> texts;
  std::vector<std::size_t> known;
  for (std::size_t row = 0; row < runs.size(); ++row) {
    if (runs[row].opened_wall_ns <= 0) continue;
    known.push_back(row);
    auto place = texts.begin();
    for (const auto& [path, text] : runs[row].settings) {
      place = texts.try_emplace(place, path, runs.size());
      (place++)->second[row] = &text;
    }
  }
  const auto value_of = [](const std::string* text) {
    return text != nullptr ? parse_json(*text, kMaxConfigDepth).value_or(Json()) : Json();
  };
  for (const auto& [path, by_run] : texts) {
    const std::string* first = by_run[known.front()];
    // Texts are compared first, as that is quick. Values tell that 1 is 1.0.
    const auto is_same = [&, &own = by_run](std::size_t row) {
      return (first != nullptr && own[row] != nullptr && *own[row] == *first) ||
             value_of(own[row]) == value_of(first);
    };
    if (std::ranges::all_of(known, is_same)) {
      list.shared_settings.emplace_back(path);
      continue;
    }
    Column& column =
        list.columns.emplace_back(Column{Column::Kind::setting, "", std::string(path)});
    std::ranges::transform(by_run, std::back_inserter(column.cells), value_of);
  }
}

void add_metrics(RunList& list, const std::vector<ListedRun>& runs) {
  std::map<std::string_view, std::size_t> places;
  for (std::size_t row = 0; row < runs.size(); ++row) {
    for (const MetricRange& metric : runs[row].metrics) {
      const auto [place, is_new] = places.try_emplace(metric.name, list.columns.size());
      if (is_new) {
        list.columns.push_back(
            {Column::Kind::metric, "", metric.name, std::vector<Json>(runs.size())});
      }
      list.columns[place->second].cells[row] = metric.last;
    }
  }
}

/// A name that is taken gets a prefix. A setting's title loses the groups that say nothing.
void name_columns(std::vector<Column>& columns) {
  std::set<std::string> keys;
  std::map<std::string, int> uses;
  const auto last_part = [](const std::string& path) { return path.substr(path.rfind('.') + 1); };
  for (Column& column : columns) {
    column.key = column.title;
    while (!keys.insert(column.key).second)
      column.key.insert(0, column.kind == Column::Kind::setting ? "config/" : "logged/");
    if (column.kind != Column::Kind::metric) ++uses[last_part(column.key)];
  }
  for (Column& column : columns) {
    const std::string last = last_part(column.key);
    const bool is_enough = column.kind == Column::Kind::setting && uses[last] == 1;
    column.title = is_enough ? last : column.key;
    if (column.kind == Column::Kind::metric && uses[column.key] > 0)
      column.title.insert(0, "logged/");
  }
}

}  // namespace

ListedRun listed(const store::RunFiles& files, const Summary& summary) {
  const auto steady = [&summary](const steps::Figure& figure) {
    return summary.steady.steps > 0 ? or_null(figure.of_job(summary.steady)) : Json();
  };
  const std::int64_t start_ns = summary.attempts.front().opened_wall_ns;
  return {files,
          start_ns,
          {{"run_id", summary.run_id},
           {"name", text_or_null(summary.name)},
           {"status", store::name_of(summary.status)},
           {"directory", files.directory().native()},
           {"started", start_ns > 0 ? Json(format_utc(start_ns)) : Json()},
           {"steps", summary.steps.count},
           {"step_s", steady(steps::kStepSeconds)},
           {"tokens_per_second", steady(steps::kTokensPerSecond)},
           {"samples_per_second", steady(steps::kSamplesPerSecond)},
           {"mfu", steady(steps::kMfu)},
           {"peak_bytes", or_null(summary.memory.peak, &Peak::bytes)},
           {"finding", summary.findings.empty() ? Json() : Json(summary.findings.front().kind)},
           {"damage", text_or_null(damage_of(summary))}},
          settings_of(summary),
          summary.metrics};
}

RunList::RunList(std::vector<ListedRun> runs) {
  for (const char* key : kOwnKeys) {
    Column& column = columns.emplace_back(Column{Column::Kind::own, key, key});
    for (ListedRun& run : runs) column.cells.push_back(std::move(run.own[key]));
  }
  add_settings(*this, runs);
  add_metrics(*this, runs);
  name_columns(columns);
  for (ListedRun& run : runs) files.push_back(std::move(run.files));
}

const std::vector<Json>& RunList::own(std::string_view key) const {
  return std::ranges::find(columns, key, &Column::key)->cells;
}

RunList read_run_list(std::span<const std::filesystem::path> paths) {
  constexpr unsigned kMostThreads = 8;
  std::vector<ListedRun> runs;
  for (store::RunFiles& files : store::find_runs(paths)) runs.push_back({std::move(files)});
  std::atomic<std::size_t> next = 0;
  const auto read = [&] {
    for (std::size_t i = next++; i < runs.size(); i = next++) runs[i] = read_listed(runs[i].files);
  };
  std::vector<std::future<void>> helpers;
  for (unsigned i = 1; i < std::min(std::thread::hardware_concurrency(), kMostThreads); ++i)
    helpers.push_back(std::async(read));
  read();
  for (std::future<void>& helper : helpers) helper.get();
  std::ranges::stable_sort(runs, {}, [](const ListedRun& run) {
    return run.opened_wall_ns > 0 ? run.opened_wall_ns : INT64_MAX;
  });
  return RunList(std::move(runs));
}

}  // namespace stepscope::analyze
