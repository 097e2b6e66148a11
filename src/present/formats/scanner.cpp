#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "present/formats/formats.hpp"

namespace stepscope::present {
namespace {

/// The Scanner's own form: units of 1,024 under decimal names, with one decimal.
std::string scanner_size(std::int64_t bytes) {
  auto size = static_cast<double>(bytes);
  for (const char* prefix : {"", "K", "M", "G", "T"}) {
    if (size < 1024) return fmt::format("{:.1f} {}B", size, prefix);
    size /= 1024;
  }
  return fmt::format("{:.1f} PB", size);
}

/// Keeps the steps that have marks, and what the Scanner says beside them.
class ScannerLog : public steps::Assembler {
 public:
  using Assembler::Assembler;

  struct Step {
    std::optional<steps::StepRow> row;
    std::optional<steps::Memory> memory;
    std::int64_t peak_so_far = 0;
  };

  /// Null if no completed step has marks.
  const Step* nearest_to(std::int64_t wanted) {
    std::erase_if(kept_,
                  [this](const auto& step) { return !step.second.row || !is_marked(step.first); });
    const auto nearest = std::ranges::min_element(kept_, {}, [wanted](const auto& step) {
      return std::abs(static_cast<double>(step.first) - static_cast<double>(wanted));
    });
    return nearest != kept_.end() ? &nearest->second : nullptr;
  }

  std::optional<std::int64_t> first_begin_ns;
  /// The first save: all checkpoint time up to the step that follows it.
  std::optional<double> first_checkpoint_s;

 private:
  bool is_marked(std::int64_t number) {
    const std::vector<steps::Mark>& marks = log().scans.marks;
    for (; marks_seen_ < marks.size(); ++marks_seen_) marked_.insert(marks[marks_seen_].step);
    return marked_.contains(number);
  }

  /// The last completed step's marks are written as the run closes, and an unfinished step may
  /// follow it. So a step without marks is dropped only when it is two behind.
  Step& keep(std::int64_t number) {
    const auto latest = kept_.lower_bound(wrapping_subtract(number, 1));
    while (latest != kept_.begin() && !is_marked(std::prev(latest)->first)) {
      kept_.erase(std::prev(latest));
    }
    return kept_[number];
  }

  void on_step(const steps::StepRow& row) override {
    if (!first_begin_ns) first_begin_ns = row.begin_ns;
    if (row.is_complete()) keep(row.number).row = row;
  }

  void on_step_memory(const steps::Memory& window) override {
    Step& step = keep(window.step);
    step.memory = window;
    step.peak_so_far = log().memory.highest()->peak_bytes;
  }

  void on_span(const steps::Span& span) override {
    if (span.phase != steps::id_of(Phase::checkpoint)) return;
    if (!first_checkpoint_s) steps_before_checkpoint_ = log().completed_steps;
    if (steps_before_checkpoint_ != log().completed_steps) return;
    first_checkpoint_s = first_checkpoint_s.value_or(0) + to_seconds(span.duration_ns);
  }

  std::map<std::int64_t, Step> kept_;
  std::set<std::int64_t> marked_;
  std::size_t marks_seen_ = 0;
  std::int64_t steps_before_checkpoint_ = 0;
};

Json time_data(const ScannerLog& scanned, const steps::StepRow& step) {
  const steps::ProcessLog& log = scanned.log();
  const std::int64_t origin_ns = log.process.wall_ns;
  Json data = {{"pre_train", to_seconds(scanned.first_begin_ns.value_or(0))},
               {"step_begin_absolute", wrapping_add(origin_ns, step.begin_ns)}};
  const auto add = [&](const std::string& name, std::optional<std::int64_t> time_ns) {
    data[name + "_absolute"] = time_ns ? Json(wrapping_add(origin_ns, *time_ns)) : Json();
    data[name + "_relative"] = time_ns ? Json(wrapping_subtract(*time_ns, step.begin_ns)) : Json();
  };
  for (const auto& [name, phase] :
       {std::pair{"fwd", Phase::forward}, {"bwd", Phase::backward}, {"opt", Phase::optimizer}}) {
    // From the start of the first micro-batch's phase to the end of the last one's.
    std::optional<std::int64_t> begin_ns;
    std::optional<std::int64_t> end_ns;
    bool inside = false;
    for (const steps::Mark& mark : log.scans.marks) {
      if (mark.step != step.number || mark.time_ns < step.begin_ns || mark.time_ns > step.end_ns)
        continue;
      if (inside) end_ns = mark.time_ns;
      inside = mark.phase == steps::id_of(phase);
      if (inside && !begin_ns) begin_ns = mark.time_ns;
    }
    add(name + std::string("_begin"), begin_ns);
    add(name + std::string("_end"), end_ns);
  }
  add("step_end", step.end_ns);
  return data;
}

Json mem_data(const steps::ProcessLog& log, const ScannerLog::Step& step) {
  steps::KnownBytes maxima;
  std::optional<std::int64_t> at_end;
  std::optional<std::int64_t> peak_so_far;
  if (step.memory) {
    maxima = log.known_maxima(step.memory->max);
    at_end = steps::total(step.memory->at_end);
    peak_so_far = step.peak_so_far;
  }
  const auto size = [](std::optional<std::int64_t> bytes) {
    return bytes ? Json(scanner_size(*bytes)) : Json();
  };
  const auto most = [&](Category category) { return size(maxima[steps::index_of(category)]); };
  return {{"activation", most(Category::activations)},
          {"gradients", most(Category::gradients)},
          {"cudamem", size(at_end)},
          {"cuda_max_mem", size(peak_so_far)},
          {"model", most(Category::parameters)},
          {"optimizer", most(Category::optimizer)}};
}

/// The Scanner counts padding, and leaves out the step's tail.
Json tps_data(const steps::StepRow& step) {
  const std::optional<double> slots = step.figures.get(steps::StepField::slots);
  const double seconds = to_seconds(wrapping_subtract(step.end_ns, step.begin_ns));
  return {{"tokens", slots ? Json(whole_number(*slots)) : Json()},
          {"tps", or_null(steps::ratio(slots, seconds))}};
}

/// Calls by function, dtype and the number of elements in their input.
Json net_data(const steps::ProcessLog& log, const steps::StepRow& step) {
  Json summary = Json::object();
  if (const auto found = log.scans.calls.find(step.number); found != log.scans.calls.end()) {
    for (const auto& calls : found->second) {
      const auto kind = log.collective_kinds.find(calls.kind);
      if (kind == log.collective_kinds.end()) continue;
      Json& count = summary[kind->second.function]["torch." + kind->second.dtype]
                           [std::to_string(calls.input_elements)];
      count = wrapping_add(count.is_null() ? 0 : count.get<std::int64_t>(), calls.count);
    }
  }
  return {{"summary", summary}};
}

Json metadata(const ScannerLog& scanned) {
  const steps::ProcessLog& log = scanned.log();
  Json data = Json::object();
  if (scanned.first_checkpoint_s) data["checkpoint"] = *scanned.first_checkpoint_s;
  const std::optional<Json> config = parse_json(log.config_json, kMaxConfigDepth);
  if (log.model && config && config->contains("peft_config")) {
    data["peft_trainable_params"] = {log.model->trainable_parameters, log.model->parameters};
  }
  return data;
}

}  // namespace

std::optional<Scan> scan_nearest(const steps::RunFiles& run, std::optional<std::int64_t> wanted) {
  std::vector<steps::LogFile> files = steps::list_logs(run);
  std::ranges::reverse(files);
  for (const steps::LogFile& file : files) {
    if (file.rank != 0) continue;
    ScannerLog scanned(file);
    scanned.read_all();
    const ScannerLog::Step* found = scanned.nearest_to(wanted.value_or(0));
    if (found == nullptr || !found->row) continue;
    const std::optional<steps::StepRow>& step = found->row;
    const Json json = {{"time_data", time_data(scanned, *step)},
                       {"mem_data", mem_data(scanned.log(), *found)},
                       {"tps_data", tps_data(*step)},
                       {"net_data", net_data(scanned.log(), *step)},
                       {"metadata", metadata(scanned)}};
    return Scan{step->number, dump_json(json)};
  }
  return std::nullopt;
}

}  // namespace stepscope::present
