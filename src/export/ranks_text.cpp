#include "export/ranks_text.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "analyze/throughput.hpp"
#include "base/units.hpp"
#include "export/table.hpp"

namespace stepscope::present {
namespace {

using analyze::RankSummary;
using analyze::Summary;

constexpr std::size_t kMaxRanksListed = 16;

/// How a rank stands beside the one that got furthest. Empty if it is level and well.
Table::Cell standing(const Summary& summary, const RankSummary& rank, std::int64_t furthest) {
  if (rank.attempt != summary.attempts.back().number)
    return {"not in the last attempt", Style::red};
  const Status status = rank.state.status;
  const std::int64_t behind = analyze::whole_number(static_cast<double>(furthest) -
                                                    static_cast<double>(rank.state.last_step));
  // Logs of live ranks are read one after another, and reach the disk twice a second.
  const double behind_s = static_cast<double>(behind) * rank.state.recent_step_s.value_or(1e9);
  const bool is_late = status == Status::running ? behind > 1 && behind_s > 5 : behind > 0;
  const std::string lag = is_late ? counted(behind, "step") + " behind" : "";
  if (status == Status::running || status == Status::finished) {
    const bool differs = status != summary.status && lag.empty();
    return {differs ? std::string(store::name_of(status)) : lag,
            is_late ? Style::yellow : Style::dim};
  }
  return {std::string(store::name_of(status)) + (is_late ? ", " + lag : ""), style_of(status)};
}

}  // namespace

std::vector<std::vector<std::string>> collective_rows(const Summary& summary) {
  const double steps = std::max(static_cast<double>(summary.steps.count), 1.0);
  std::vector<std::vector<std::string>> rows;
  rows.reserve(summary.collectives.size());
  for (const analyze::CollectiveUse& use : summary.collectives) {
    rows.push_back(
        {use.op, use.dtype, fmt::format("{:.4g}", use.calls / steps),
         use.dtype.empty() ? "" : format_bytes(analyze::whole_number(use.bytes / steps))});
  }
  return rows;
}

std::string communication_phrase(const Summary& summary) {
  const double steps = std::max(static_cast<double>(summary.steps.count), 1.0);
  const analyze::Time& time = summary.throughput.time;
  if (!time.communication_s) return {};
  std::string text = "under way for " + format_seconds(*time.communication_s / steps) + " a step";
  if (time.exposed_communication_s) {
    text += fmt::format(", {} of it not hidden by compute ({} of step time)",
                        format_seconds(*time.exposed_communication_s / steps),
                        format_percent(*time.exposed_communication_s, time.in_steps_s()));
  }
  return text;
}

std::string collectives_section(const Summary& summary, bool color) {
  if (summary.collectives.empty()) return {};
  Table table("llrr");
  table.add({{"Collectives", Style::bold},
             {""},
             {"calls a step", Style::dim},
             {"size a step", Style::dim}});
  for (const std::vector<std::string>& row : collective_rows(summary)) {
    table.add({{"  " + row[0]}, {row[1], Style::dim}, {row[2]}, {row[3]}});
  }
  const std::string times = communication_phrase(summary);
  return table.render(color) + (times.empty() ? "" : "  " + times + "\n");
}

std::string missing_ranks_line(const Summary& summary) {
  constexpr int kMaxRanges = 8;
  const std::vector<int>& missing = summary.missing_ranks;
  if (missing.empty()) return {};
  std::string list;
  int ranges = 0;
  for (std::size_t first = 0, last = 0; first < missing.size(); first = ++last) {
    while (last + 1 < missing.size() && missing[last + 1] == missing[last] + 1) ++last;
    if (ranges++ == kMaxRanges) {
      list += ", ...";
      break;
    }
    list += fmt::format("{}{}", list.empty() ? "" : ", ", missing[first]);
    if (last > first) list += fmt::format("-{}", missing[last]);
  }
  return fmt::format("{} {} missing", missing.size() == 1 ? "rank" : "ranks",
                     list + (missing.size() == 1 ? " is" : " are"));
}

std::string ranks_section(const Summary& summary, bool color) {
  if (summary.world_size < 2 && summary.ranks.size() < 2) return {};
  std::int64_t furthest = INT64_MIN;
  for (const RankSummary& rank : summary.ranks) {
    if (rank.attempt == summary.attempts.back().number)
      furthest = std::max(furthest, rank.state.last_step);
  }
  // In a long list, the ranks that stand out come first.
  std::vector<const RankSummary*> listed;
  listed.reserve(summary.ranks.size());
  for (const RankSummary& rank : summary.ranks) listed.push_back(&rank);
  std::ranges::stable_partition(listed, [&](const RankSummary* rank) {
    return !standing(summary, *rank, furthest).text.empty() ||
           std::ranges::count(summary.findings, rank->rank, &analyze::Finding::rank) > 0;
  });
  listed.resize(std::min(listed.size(), kMaxRanksListed));
  std::ranges::sort(listed);

  const bool has_waits = summary.throughput.time.exposed_communication_s.has_value();
  Table table("llrrrrl");
  table.add({{"Ranks", Style::bold},
             {"host", Style::dim},
             {"tokens", Style::dim},
             {"tokens/s", Style::dim},
             {"peak", Style::dim},
             {has_waits ? "waiting" : "", Style::dim}});
  for (const RankSummary* rank : listed) {
    const analyze::Throughput& work = rank->throughput;
    table.add({{fmt::format("  {}", rank->rank)},
               {rank->host},
               {or_dash(work.counts.real, format_count)},
               {or_dash(work.tokens_per_second(), format_rate)},
               {rank->memory.peak ? format_bytes(rank->memory.peak->bytes) : "-"},
               {has_waits ? or_dash(work.time.exposed_communication_s, format_seconds) : ""},
               standing(summary, *rank, furthest)});
  }
  std::string text = table.render(color);
  if (const std::size_t more = summary.ranks.size() - listed.size(); more > 0) {
    text += fmt::format("  and {} more, in --json\n", more);
  }
  if (!summary.missing_ranks.empty())
    text += "  " + paint(missing_ranks_line(summary), Style::red, color) + "\n";
  return text;
}

}  // namespace stepscope::present
