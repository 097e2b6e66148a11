#include "export/answers_text.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "analyze/findings.hpp"
#include "analyze/place.hpp"
#include "analyze/scans.hpp"
#include "base/units.hpp"
#include "export/table.hpp"

namespace stepscope::present {
namespace {

using analyze::ModuleUse;
using analyze::Summary;

constexpr std::size_t kBlocksListed = 6;
constexpr std::size_t kModulesListed = 8;

}  // namespace

std::string ending_phrase(const analyze::AttemptSummary& attempt, int world_size) {
  std::string text;
  if (const std::optional<analyze::Whereabouts>& at = attempt.ended_in) {
    text = "in " + format_place(at->step, at->phase);
    if (world_size > 1) text += fmt::format(" on rank {}", at->rank);
    if (at->micro_batch > 1) text += fmt::format(", micro-batch {}", at->micro_batch);
    if (!at->batch_shape.empty())
      text += fmt::format(", batch {}", fmt::join(at->batch_shape, "×"));
  }
  if (attempt.reason.empty() && attempt.cause_status == Status::killed && !text.empty()) {
    return text + ": the process was killed";
  }
  if (attempt.reason.empty()) return text;
  return text + (text.empty() ? "" : ": ") + attempt.reason.substr(0, attempt.reason.find('\n'));
}

std::string all_clear(const Summary& summary) {
  if (summary.status != Status::finished && summary.status != Status::running) {
    return "Nothing in its time or memory explains how this run ended.";
  }
  if (std::ranges::count(summary.timeline, true, &analyze::JobStep::is_steady) <
      analyze::kFewestSteadySteps) {
    return "Nothing looks wrong, but there are too few steps to judge its speed.";
  }
  return "This run looks healthy.";
}

std::string shape_phrase(const analyze::LargeBlock& block) {
  if (block.shape.empty()) return block.dtype;
  return fmt::format("{} {}", fmt::join(block.shape, "×"), block.dtype);
}

const analyze::Scan* main_scan(const Summary& summary) {
  if (summary.scans.empty()) return nullptr;
  const auto& peak = summary.memory.peak;
  return &*std::ranges::max_element(summary.scans, {}, [&peak](const analyze::Scan& scan) {
    return std::pair(peak && peak->scanned_step == scan.step, scan.peak_bytes);
  });
}

std::vector<ModuleUse> costliest_modules(const analyze::Scan& scan, std::size_t count) {
  std::vector<ModuleUse> modules = analyze::merge_repeats(scan.modules);
  double all_s = 1e-12;
  for (const ModuleUse& use : modules) all_s += use.forward_s + use.backward_s;
  const double all_bytes = std::max(static_cast<double>(scan.peak_bytes.value_or(0)), 1.0);
  std::ranges::stable_sort(modules, std::greater(), [&](const ModuleUse& use) {
    return std::max((use.forward_s + use.backward_s) / all_s,
                    static_cast<double>(store::total(use.at_peak)) / all_bytes);
  });
  modules.resize(std::min(modules.size(), count));
  return modules;
}

std::string findings_section(const Summary& summary, bool color) {
  if (summary.findings.empty()) {
    const bool healthy = summary.status <= Status::running;
    return paint("No findings.", healthy ? Style::green : Style::bold, color) + " " +
           all_clear(summary) + "\n";
  }
  std::string text = paint("Findings", Style::bold, color) + "\n";
  int number = 0;
  for (const analyze::Finding& finding : summary.findings) {
    const Style style = finding.weight >= analyze::kFatal ? Style::red : Style::yellow;
    text += fmt::format("  {}. {}\n", ++number, paint(finding.kind, style, color)) +
            wrap(finding.message, 5) + wrap("Next: " + finding.next_step, 5);
  }
  return text;
}

std::string last_seen_section(const Summary& summary, bool color) {
  const std::optional<analyze::Whereabouts>& at = summary.attempts.back().ended_in;
  if (!at || !at->memory) return {};
  const auto all = static_cast<double>(store::total(*at->memory));
  Table table("lrl");
  table.add({{"Last known memory", Style::bold}, {format_bytes(store::total(*at->memory))}});
  for (std::size_t i = 0; i < store::kCategoryNames.size(); ++i) {
    const std::int64_t bytes = (*at->memory)[i];
    table.add({{"  " + std::string(store::kCategoryNames[i])},
               {format_bytes(bytes)},
               {bar(static_cast<double>(bytes) / all), Style::cyan}});
  }
  return table.render(color);
}

std::string largest_section(const Summary& summary, bool color) {
  const std::optional<analyze::Peak>& peak = summary.memory.peak;
  if (!peak || peak->largest.empty()) return {};
  const bool named = peak->scanned_step.has_value();
  Table table("rllll");
  table.add({{"Largest at peak", Style::bold},
             {"category", Style::dim},
             {"made in", Style::dim},
             {named ? "module" : "", Style::dim},
             {named ? "shape" : "", Style::dim}});
  for (std::size_t i = 0; i < std::min(peak->largest.size(), kBlocksListed); ++i) {
    const analyze::LargeBlock& block = peak->largest[i];
    table.add({{format_bytes(block.bytes)},
               {std::string(store::name_of(block.category))},
               {block.birth_phase},
               {block.module},
               {shape_phrase(block)}});
  }
  return table.render(color);
}

std::string modules_section(const Summary& summary, bool color) {
  const analyze::Scan* scan = main_scan(summary);
  if (scan == nullptr || scan->modules.empty()) return {};
  Table table("lrrr");
  table.add({{fmt::format("Modules in step {}", scan->step), Style::bold},
             {"forward", Style::dim},
             {"backward", Style::dim},
             {"at peak", Style::dim}});
  for (const ModuleUse& use : costliest_modules(*scan, kModulesListed)) {
    table.add({{"  " + (use.name.empty() ? "(no module)" : use.name)},
               {format_seconds(use.forward_s)},
               {format_seconds(use.backward_s)},
               {scan->peak_bytes ? format_bytes(store::total(use.at_peak)) : "-"}});
  }
  return table.render(color);
}

}  // namespace stepscope::present
