// The step table as CSV and JSON Lines: each row with the values that were logged at its step.
#include "present/formats/formats.hpp"

namespace stepscope::present {
namespace {

using Logged = std::map<std::string, double>;

/// The columns that every row has, in order.
struct Columns {
  explicit Columns(const steps::RunFiles& run) : logged(steps::read_names(steps::list_logs(run))) {
    for (const steps::Figure& figure : steps::catalogue()) own.push_back(figure.column());
    for (const std::string& phase : logged.phases_in_steps)
      own.push_back(steps::phase_series_name(phase));
  }

  /// A logged name is its own column, unless a built-in column has that name.
  [[nodiscard]] std::string of_logged(const std::string& name) const {
    const bool is_taken = std::ranges::find(own, name) != own.end();
    return is_taken || name.starts_with("logged/") ? "logged/" + name : name;
  }

  steps::LoggedNames logged;
  std::vector<std::string> own = {"attempt", "rank", "step", "skipped", "started"};
};

/// Calls `write` with each row's own cells and its logged values. A second reader of the log stays
/// some way ahead of the steps, so that a value is found even if it was logged well after its step.
class TableRows : public steps::Assembler {
 public:
  using Write = std::function<void(std::vector<Json> own, const Logged& logged)>;

  TableRows(const steps::LogFile& file, const Columns& columns, const Write& write)
      : Assembler(file), points_(file), columns_(columns), write_(write) {}

 private:
  static constexpr std::size_t kMostValuesAhead = 65'536;

  void on_step(const steps::StepRow& row) override {
    if (!row.is_complete()) return;
    write_values_before(row.number);
    std::vector<Json> cells = {log().process.attempt, log().process.rank, row.number,
                               row.outcome == steps::StepOutcome::skipped,
                               format_utc(log().wall_ns_at(row.begin_ns))};
    for (const steps::Figure& figure : steps::catalogue()) {
      const std::optional<double> value = figure.of(row);

      cells.push_back(value && figure.is_whole() ? Json(whole_number(*value)) : or_null(value));
    }
    for (const std::string& phase : columns_.logged.phases_in_steps)
      cells.emplace_back(row.phase_s(phase));
    write_(std::move(cells), take_values(row.number));
  }

  void on_end() override { write_values_before(std::nullopt); }

  /// Values at a step with no row, such as a baseline before step 1, get a row of their own.
  void write_values_before(std::optional<std::int64_t> step) {
    for (read_ahead(); !ahead_.empty() && (!step || ahead_.begin()->first < *step); read_ahead()) {
      const std::int64_t number = ahead_.begin()->first;
      std::vector<Json> cells = {log().process.attempt, log().process.rank, number};
      cells.resize(columns_.own.size());
      write_(std::move(cells), take_values(number));
    }
  }

  void read_ahead() {
    while (values_ahead_ < kMostValuesAhead || ahead_.size() < 2) {
      const std::optional<steps::Point> point = points_.next();
      if (!point) return;
      if (ahead_[point->step].insert_or_assign(std::string(point->name), point->value).second)
        ++values_ahead_;
    }
  }

  Logged take_values(std::int64_t step) {
    auto found = ahead_.extract(step);
    if (!found) return {};
    values_ahead_ -= found.mapped().size();
    return std::move(found.mapped());
  }

  steps::PointReader points_;
  const Columns& columns_;
  const Write& write_;
  std::map<std::int64_t, Logged> ahead_;  ///< By step.
  std::size_t values_ahead_ = 0;
};

void write_table(const steps::RunFiles& run, const Columns& columns,
                 const TableRows::Write& write) {
  for (const steps::LogFile& file : steps::list_logs(run))
    TableRows(file, columns, write).read_all();
}

}  // namespace

void visit_step_table(const steps::RunFiles& run, const TakeCells& header, const TakeCells& row) {
  const Columns columns(run);
  std::vector<Json> names(columns.own.begin(), columns.own.end());
  for (const std::string& name : columns.logged.series) names.emplace_back(columns.of_logged(name));
  header(names);
  write_table(run, columns, [&](std::vector<Json> cells, const Logged& logged) {
    for (const std::string& name : columns.logged.series) {
      const auto found = logged.find(name);
      cells.push_back(found != logged.end() ? Json(found->second) : Json());
    }
    row(cells);
  });
}

void write_steps_csv(const steps::RunFiles& run, TextSink& out) {
  const auto write = [&out](const std::vector<Json>& cells) { out.add(csv_line(cells)); };
  visit_step_table(run, write, write);
}

void write_steps_jsonl(const steps::RunFiles& run, TextSink& out) {
  const Columns columns(run);
  write_table(run, columns, [&](std::vector<Json> cells, const Logged& logged) {
    Json::object_t row;
    row.reserve(cells.size() + logged.size());
    for (std::size_t i = 0; i < cells.size(); ++i)
      row.emplace_back(columns.own[i], std::move(cells[i]));
    for (const auto& [name, value] : logged)
      row.emplace_back(columns.of_logged(name), number_json(value));
    out.add(dump_json(std::move(row)) + '\n');
  });
}

}  // namespace stepscope::present
