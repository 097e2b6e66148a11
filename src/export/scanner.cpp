#include "export/scanner.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "analyze/step_memory.hpp"
#include "analyze/throughput.hpp"
#include "base/json.hpp"
#include "base/limits.hpp"
#include "store/process_log.hpp"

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

const store::Step* nearest_scanned(const store::ProcessLog& log, std::int64_t wanted) {
  const auto distance = [wanted](const store::Step* step) {
    return std::abs(static_cast<double>(step->number) - static_cast<double>(wanted));
  };
  const store::Step* nearest = nullptr;
  for (const store::Mark& mark : log.marks) {
    const auto step = std::ranges::lower_bound(log.steps, mark.step, {}, &store::Step::number);
    if (step == log.steps.end() || step->number != mark.step ||
        step->outcome == store::StepOutcome::unfinished) {
      continue;
    }
    if (nearest == nullptr || distance(&*step) < distance(nearest)) nearest = &*step;
  }
  return nearest;
}

Json time_data(const store::ProcessLog& log, const store::Step& step) {
  const std::int64_t origin_ns = log.process.wall_ns;
  Json data = {{"pre_train", analyze::to_seconds(log.steps.front().begin_ns)},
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
    for (const store::Mark& mark : log.marks) {
      if (mark.step != step.number || mark.time_ns < step.begin_ns || mark.time_ns > step.end_ns)
        continue;
      if (inside) end_ns = mark.time_ns;
      inside = mark.phase == store::id_of(phase);
      if (inside && !begin_ns) begin_ns = mark.time_ns;
    }
    add(name + std::string("_begin"), begin_ns);
    add(name + std::string("_end"), end_ns);
  }
  add("step_end", step.end_ns);
  return data;
}

Json mem_data(const store::ProcessLog& log, const store::Step& step) {
  const std::map<std::int64_t, store::Memory> by_step = analyze::memory_by_step(log);
  const auto found = by_step.find(step.number);
  const store::Memory memory = found != by_step.end() ? found->second : store::Memory{};
  std::int64_t peak_so_far = 0;
  for (const store::Memory& window : log.memory) {
    if (window.step > step.number) break;
    if (window.step < step.number || window.window != store::MemoryWindow::between) {
      peak_so_far = std::max(peak_so_far, store::total(window.at_peak));
    }
  }
  const auto size = [&](std::int64_t bytes) {
    return found != by_step.end() ? Json(scanner_size(bytes)) : Json();
  };
  const auto most = [&](Category category) { return size(memory.max[store::index_of(category)]); };
  return {{"activation", most(Category::activations)},    {"gradients", most(Category::gradients)},
          {"cudamem", size(store::total(memory.at_end))}, {"cuda_max_mem", size(peak_so_far)},
          {"model", most(Category::parameters)},          {"optimizer", most(Category::optimizer)}};
}

Json tps_data(const store::Step& step) {
  const std::optional<std::int64_t> slots = step.figures.get(store::StepField::slots);
  const double seconds = analyze::to_seconds(wrapping_subtract(step.end_ns, step.begin_ns));
  return {{"tokens", slots ? Json(*slots) : Json()},
          {"tps", slots && seconds > 0 ? Json(static_cast<double>(*slots) / seconds) : Json()}};
}

/// Calls by function, dtype and the number of elements in their input.
Json net_data(const store::ProcessLog& log, const store::Step& step) {
  Json summary = Json::object();
  if (const auto found = log.collectives.sized.find(step.number);
      found != log.collectives.sized.end()) {
    for (const store::CollectiveCalls& calls : found->second) {
      const auto kind = log.collectives.kinds.find(calls.kind);
      if (kind == log.collectives.kinds.end()) continue;
      Json& count = summary[kind->second.function]["torch." + kind->second.dtype]
                           [std::to_string(calls.input_elements)];
      count = wrapping_add(count.is_null() ? 0 : count.get<std::int64_t>(), calls.count);
    }
  }
  return {{"summary", summary}};
}

/// The first save: all checkpoint time up to the step that follows it.
std::optional<double> first_checkpoint_s(const store::ProcessLog& log) {
  std::optional<std::int64_t> total_ns;
  std::int64_t until_ns = INT64_MAX;
  for (const store::Span& span : log.spans) {
    if (span.phase != store::id_of(Phase::checkpoint) || span.begin_ns >= until_ns) continue;
    const auto next =
        std::ranges::upper_bound(log.steps, span.begin_ns, {}, &store::Step::begin_ns);
    if (next != log.steps.end()) until_ns = next->begin_ns;
    analyze::add_known(total_ns, span.duration_ns);
  }
  return total_ns ? std::optional(analyze::to_seconds(*total_ns)) : std::nullopt;
}

Json metadata(const store::ProcessLog& log) {
  Json data = Json::object();
  if (const std::optional<double> seconds = first_checkpoint_s(log)) data["checkpoint"] = *seconds;
  const std::optional<Json> config = parse_json(log.config_json, kMaxConfigDepth);
  if (log.model && config && config->contains("peft_config")) {
    data["peft_trainable_params"] = {log.model->trainable_parameters, log.model->parameters};
  }
  return data;
}

}  // namespace

std::optional<Scan> scan_nearest(const store::RunFiles& run, std::optional<std::int64_t> wanted) {
  std::vector<store::LogFile> files = store::list_logs(run);
  std::ranges::reverse(files);
  for (const store::LogFile& file : files) {
    if (file.rank != 0) continue;
    const store::ProcessLog log = store::read_process_log(file);
    const store::Step* step = nearest_scanned(log, wanted.value_or(0));
    if (step == nullptr) continue;
    const Json json = {{"time_data", time_data(log, *step)},
                       {"mem_data", mem_data(log, *step)},
                       {"tps_data", tps_data(*step)},
                       {"net_data", net_data(log, *step)},
                       {"metadata", metadata(log)}};
    return Scan{step->number, dump_json(json)};
  }
  return std::nullopt;
}

}  // namespace stepscope::present
