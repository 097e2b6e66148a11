#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "analyze/settings.hpp"
#include "analyze/throughput.hpp"
#include "base/units.hpp"
#include "export/report_sections.hpp"
#include "store/process_log.hpp"
#include "store/series.hpp"

namespace stepscope::present {
namespace {

using html::card;
using html::escape;
using store::SampleField;
using Rows = std::vector<std::vector<std::string>>;

/// Each costs a pass over the rank's logs.
constexpr std::size_t kMaxMetrics = 48;
constexpr std::size_t kValueColumns = 400;

std::string metric_card(const std::string& name, Series series) {
  Chart chart{.from_zero = false};
  for (const std::int64_t step : series.steps) chart.x.push_back(static_cast<double>(step));
  std::string note = fmt::format("Last {:.5g}, of {}.", series.values.back(),
                                 counted(std::ssize(series.values), "point"));
  if (!std::ranges::all_of(series.values, [](double value) { return std::isfinite(value); })) {
    note += " Red lines mark values that are not finite.";
  }
  chart.layers.push_back({name, "accent", std::move(series.values)});
  return card(name, note, chart_svg(chart));
}

/// A sampled figure over time. With a `scale` it is a counter, and its rate times that is drawn.
std::string sampled_card(const std::vector<store::Sample>& samples, std::string_view title,
                         SampleField field, Unit unit, std::optional<double> scale = {}) {
  Chart chart{.layers = {{"", "accent"}}, .x_unit = Unit::seconds, .y_unit = unit};
  std::vector<double>& values = chart.layers[0].values;
  const store::Sample* before = nullptr;
  for (const store::Sample& sample : samples) {
    if (!sample.figures.get(field)) continue;
    const double time_s = analyze::to_seconds(sample.time_ns);
    auto value = static_cast<double>(sample.figures.or_zero(field));
    if (scale) {
      const store::Sample* earlier = std::exchange(before, &sample);
      const double seconds =
          earlier != nullptr ? time_s - analyze::to_seconds(earlier->time_ns) : 0;
      if (earlier == nullptr || seconds < 0.1) continue;
      value = (value - static_cast<double>(earlier->figures.or_zero(field))) / seconds * *scale;
    }
    chart.x.push_back(time_s);
    values.push_back(value);
  }
  if (values.size() < 2 || std::ranges::max(values) <= 0) return {};
  return card(title, "", chart_svg(chart));
}

}  // namespace

std::string metrics_html(const analyze::Summary& summary, const store::RunFiles& run) {
  const int rank = summary.ranks.front().rank;
  std::vector<std::string> names = store::read_series_names(run, rank);
  const std::size_t more = names.size() - std::min(names.size(), kMaxMetrics);
  names.resize(names.size() - more);
  std::string charts;
  Rows single;
  for (const std::string& name : names) {
    Series series = store::read_series(run, name, rank).value_or(Series{});
    if (series.values.size() > 1) {
      charts += metric_card(name, std::move(series));
    } else if (!series.values.empty()) {
      single.push_back(
          {escape(name), format_count(series.steps[0]), fmt::format("{:.6g}", series.values[0])});
    }
  }
  charts += card("Logged once", "", html::table("lrr", {"name", "step", "value"}, single));
  return side_by_side(charts) +
         (more > 0 ? fmt::format(R"(<p class="note">{} more are not drawn.</p>)", more) : "");
}

std::string system_html(const analyze::Summary& summary, const store::RunFiles& run) {
  const std::vector<store::LogFile> logs = store::list_logs(run);
  if (logs.empty()) return {};
  const auto file = std::ranges::find(logs, logs.back().attempt, &store::LogFile::attempt);
  const store::ProcessLog log = store::read_process_log(*file);
  const std::vector<store::Sample>& samples = log.samples;

  Rows rows;
  const auto add_bytes = [&rows](const char* name, std::optional<std::int64_t> bytes) {
    if (bytes) rows.push_back({name, format_bytes(*bytes)});
  };
  const analyze::SystemUse& use = summary.system;
  const auto host = use.fullest.value_or(store::Sample{}).figures;
  if (use.cpu_s) rows.push_back({"CPU time", format_seconds(*use.cpu_s)});
  add_bytes("Read from storage", use.read_bytes);
  add_bytes("Written to storage", use.written_bytes);
  add_bytes("Most resident memory of a process", summary.memory.process_bytes);
  add_bytes("Most host memory in use", host.get(SampleField::memory_used_bytes));
  add_bytes("Host memory limit", host.get(SampleField::memory_limit_bytes));
  const std::string of_rank = summary.world_size > 1 ? fmt::format(", rank {}", file->rank) : "";
  return devices_html(summary, log.device.samples, of_rank) +
         side_by_side(sampled_card(samples, "Cores in use" + of_rank, SampleField::cpu_ns,
                                   Unit::number, 1e-9) +
                      sampled_card(samples, "Resident memory" + of_rank, SampleField::rss_bytes,
                                   Unit::bytes) +
                      sampled_card(samples, "Read per second" + of_rank, SampleField::read_bytes,
                                   Unit::bytes, 1) +
                      sampled_card(samples, "Written per second" + of_rank,
                                   SampleField::written_bytes, Unit::bytes, 1) +
                      card("Totals", "", html::table("lr", {}, rows)));
}

std::string config_html(const analyze::Summary& summary) {
  // Settings under one top-level key fold away together: a Trainer has hundreds.
  std::map<std::string, Rows> groups;
  for (const auto& [key, value] : analyze::settings_of(summary)) {
    const std::size_t dot = key.find('.');
    const bool nested = dot != std::string::npos;
    groups[nested ? key.substr(0, dot) : ""].push_back(
        {escape(nested ? key.substr(dot + 1) : key),
         "<code>" + escape(shorten(value, kValueColumns)) + "</code>"});
  }
  if (!summary.command.empty()) {
    const std::string command = fmt::format("{}", fmt::join(summary.command, " "));
    groups[""].push_back(
        {"command", "<code>" + escape(shorten(command, kValueColumns)) + "</code>"});
  }
  std::string out;
  for (const auto& [name, rows] : groups) {
    const std::string table = html::table("wl", {}, rows);
    out += name.empty() ? table
                        : fmt::format("<details><summary>{} ({})</summary>{}</details>",
                                      escape(name), counted(std::ssize(rows), "setting"), table);
  }
  return "<article>" + out + "</article>";
}

}  // namespace stepscope::present
