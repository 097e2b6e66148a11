#include "export/step_rows.hpp"

#include <algorithm>
#include <cmath>

#include "analyze/rows.hpp"
#include "analyze/step_extras.hpp"
#include "analyze/step_memory.hpp"
#include "analyze/throughput.hpp"
#include "base/units.hpp"
#include "export/csv.hpp"
#include "store/process_log.hpp"
#include "store/series.hpp"

namespace stepscope::present {
namespace {

using store::StepField;
using Cells = std::vector<std::pair<std::string, Json>>;

constexpr std::size_t kFlushBytes = std::size_t{64} << 10;

/// Every row has these cells, in this order.
Cells own_cells(const store::ProcessLog& log, const store::Step& step,
                const store::Memory* memory) {
  const store::ProcessNote& process = log.process;
  const store::StepFigures& figures = step.figures;
  Cells cells = {{"attempt", process.attempt},
                 {"rank", process.rank},
                 {"step", step.number},
                 {"skipped", step.outcome == store::StepOutcome::skipped},
                 {"started", format_utc(wrapping_add(process.wall_ns, step.begin_ns))},
                 {"step_s", analyze::to_seconds(duration_ns(figures))}};
  for (store::PhaseId phase = 0; phase < store::kStepPhaseCount; ++phase) {
    cells.emplace_back(std::string(store::kPhaseNames[phase]) + "_s",
                       analyze::to_seconds(figures.or_zero(store::time_field(phase))));
  }
  cells.emplace_back("samples", or_null(figures.get(StepField::samples)));
  cells.emplace_back("slots", or_null(figures.get(StepField::slots)));
  cells.emplace_back("real_tokens", or_null(figures.get(StepField::real_tokens)));
  cells.emplace_back("supervised_tokens", or_null(figures.get(StepField::supervised_tokens)));
  cells.emplace_back("tokens_per_second",
                     or_null(analyze::throughput_of(figures).tokens_per_second()));
  cells.emplace_back("peak_bytes",
                     memory != nullptr ? Json(store::total(memory->at_peak)) : Json());
  for (std::size_t i = 0; i < store::kCategoryNames.size(); ++i) {
    cells.emplace_back(
        std::string(store::kCategoryNames[i]) + "_bytes",
        memory != nullptr && log.has_categories() ? Json(memory->at_peak[i]) : Json());
  }
  // With the prefix, so that they take no name that a user logs, such as "mfu".
  const analyze::StepExtras extras =
      analyze::extras_of(figures, log.collectives.of_step(step.number), log);
  for (std::size_t i = 0; i < extras.size(); ++i) {
    cells.emplace_back(std::string(analyze::kOwnPrefix).append(analyze::kStepExtraNames[i]),
                       or_null(extras[i]));
  }
  return cells;
}

/// JSON has no such numbers. Python's float() and pandas read these words.
Json number_cell(double value) {
  if (std::isnan(value)) return "NaN";
  return std::isinf(value) ? Json(value > 0 ? "Infinity" : "-Infinity") : Json(value);
}

/// A logged name is its own column, unless a built-in column has that name.
std::string column_of(const std::string& name, const Cells& own) {
  const bool taken = std::ranges::find(own, name, &Cells::value_type::first) != own.end();
  return taken || name.starts_with("logged/") ? "logged/" + name : name;
}

template <class Format>
void write_rows(const store::RunFiles& run, const TextSink& write, Format format) {
  std::string text;
  for (const store::LogFile& file : store::list_logs(run)) {
    const store::ProcessLog log = store::read_process_log(file);
    const std::map<std::int64_t, store::Memory> memory = analyze::memory_by_step(log);
    std::map<std::int64_t, std::map<std::string, double>> logged;
    store::for_each_point(file, [&logged](const std::string& name, const store::Point& point) {
      logged[point.step][name] = point.value;
    });
    for (const store::Step& step : log.steps) {
      if (step.outcome == store::StepOutcome::unfinished) continue;
      const auto found = memory.find(step.number);
      text += format(own_cells(log, step, found != memory.end() ? &found->second : nullptr),
                     logged[step.number]);
      if (text.size() >= kFlushBytes) write(std::exchange(text, {}));
    }
  }
  write(text);
}

}  // namespace

void write_steps_csv(const store::RunFiles& run, const TextSink& write) {
  const std::vector<std::string> names = store::read_series_names(store::list_logs(run));
  const Cells blank = own_cells({}, {}, nullptr);
  std::vector<Json> line;
  for (const auto& [name, cell] : blank) line.emplace_back(name);
  for (const std::string& name : names) line.emplace_back(column_of(name, blank));
  write(csv_line(line));

  write_rows(run, write, [&](const Cells& own, const std::map<std::string, double>& logged) {
    line.clear();
    for (const auto& [name, cell] : own) line.push_back(cell);
    for (const std::string& name : names) {
      const auto found = logged.find(name);
      line.push_back(found != logged.end() ? Json(found->second) : Json());
    }
    return csv_line(line);
  });
}

void write_steps_jsonl(const store::RunFiles& run, const TextSink& write) {
  write_rows(run, write, [](const Cells& own, const std::map<std::string, double>& logged) {
    Json::object_t row(own.begin(), own.end());
    for (const auto& [name, value] : logged)
      row.emplace_back(column_of(name, own), number_cell(value));
    return dump_json(row) + '\n';
  });
}

}  // namespace stepscope::present
