#include "export/summary_json.hpp"

#include "analyze/throughput.hpp"
#include "base/json.hpp"
#include "base/limits.hpp"
#include "base/units.hpp"
#include "export/artifacts_view.hpp"
#include "export/devices_view.hpp"
#include "export/flops_view.hpp"

namespace stepscope::present {
namespace {

constexpr int kSchema = 1;

Json time_json(const analyze::Time& time) {
  Json phases = Json::object();
  for (const analyze::PhaseTime& phase : time.phases) phases[phase.name] = phase.seconds;
  return {{"wall_s", time.wall_s},
          {"launch_s", nullptr},
          {"phases_s", phases},
          {"device_phases_s", nullptr},
          {"communication_s", or_null(time.communication_s)},
          {"exposed_communication_s", or_null(time.exposed_communication_s)}};
}

Json tokens_json(const analyze::Throughput& work) {
  return {{"slots", or_null(work.counts.slots)},
          {"real", or_null(work.counts.real)},
          {"supervised", or_null(work.counts.supervised)},
          {"per_second", or_null(work.tokens_per_second())},
          {"per_second_per_device", or_null(work.tokens_per_second_per_device())},
          {"end_to_end_per_second", or_null(work.end_to_end_tokens_per_second())}};
}

Json categories_json(const store::BytesByCategory& bytes) {
  Json json = Json::object();
  for (std::size_t i = 0; i < bytes.size(); ++i) json[store::kCategoryNames[i]] = bytes[i];
  return json;
}

Json block_json(const analyze::LargeBlock& block) {
  return {{"bytes", block.bytes},
          {"category", store::name_of(block.category)},
          {"phase", block.birth_phase},
          {"module", text_or_null(block.module)},
          {"shape", block.dtype.empty() ? Json() : Json(block.shape)},
          {"dtype", text_or_null(block.dtype)}};
}

Json scan_json(const analyze::Scan& scan) {
  const auto module_json = [&scan](const analyze::ModuleUse& use) {
    return Json{{"module", text_or_null(use.name)},
                {"forward_s", use.forward_s},
                {"backward_s", use.backward_s},
                {"at_peak_bytes", scan.peak_bytes ? categories_json(use.at_peak) : Json()}};
  };
  return {{"step", scan.step},
          {"rank", scan.rank},
          {"peak_bytes", or_null(scan.peak_bytes)},
          {"modules", list_of(scan.modules, module_json)}};
}

Json finding_json(const analyze::Finding& finding) {
  return {{"kind", finding.kind},
          {"message", finding.message},
          {"next_step", finding.next_step},
          {"rank", or_null(finding.rank)},
          {"cost_s", or_null(finding.cost_s)},
          {"cost_bytes", or_null(finding.cost_bytes)}};
}

Json memory_json(const analyze::Memory& memory) {
  const std::optional<analyze::Peak>& peak = memory.peak;
  const bool by_category = peak && memory.has_categories;
  return {{"device", or_null(memory.source, &store::MemoryNote::device)},
          {"method", peak ? or_null(memory.source, &store::MemoryNote::method) : Json()},
          {"peak_bytes", or_null(peak, &analyze::Peak::bytes)},
          {"peak_step", or_null(peak, &analyze::Peak::step)},
          {"peak_phase", or_null(peak, &analyze::Peak::phase)},
          {"peak_rank", or_null(peak, &analyze::Peak::rank)},
          {"at_peak_bytes", by_category ? categories_json(peak->by_category) : Json()},
          {"max_bytes", by_category ? categories_json(memory.max) : Json()},
          {"after_init_bytes", or_null(memory.after_init_bytes)},
          {"reserved_bytes", nullptr},
          {"process_bytes", or_null(memory.process_bytes)},
          {"limit_bytes", or_null(memory.limit_bytes)},
          {"largest", peak ? list_of(peak->largest, block_json) : Json::array()}};
}

Json system_json(const analyze::SystemUse& use) {
  const auto host = use.fullest.value_or(store::Sample{}).figures;
  return {{"cpu_s", or_null(use.cpu_s)},
          {"read_bytes", or_null(use.read_bytes)},
          {"written_bytes", or_null(use.written_bytes)},
          {"memory_used_bytes", or_null(host.get(store::SampleField::memory_used_bytes))},
          {"memory_limit_bytes", or_null(host.get(store::SampleField::memory_limit_bytes))}};
}

Json whereabouts_json(const analyze::Whereabouts& at) {
  return {{"rank", at.rank},
          {"step", at.step},
          {"phase", at.phase},
          {"micro_batch", at.micro_batch > 0 ? Json(at.micro_batch) : Json()},
          {"batch_shape", at.batch_shape.empty() ? Json() : Json(at.batch_shape)},
          {"memory_bytes", at.memory ? categories_json(*at.memory) : Json()}};
}

Json attempt_json(const analyze::AttemptSummary& attempt) {
  return {{"status", store::name_of(attempt.status)},
          {"reason", text_or_null(attempt.reason)},
          {"started", attempt.start_wall_ns > 0 ? Json(format_utc(attempt.start_wall_ns)) : Json()},
          {"first_step", or_null(attempt.first_step)},
          {"last_step", or_null(attempt.last_step)},
          {"time", time_json(attempt.throughput.time)},
          {"tokens", tokens_json(attempt.throughput)},
          {"ended_in", attempt.ended_in ? whereabouts_json(*attempt.ended_in) : Json()}};
}

/// A mean over ranks is mostly whole, and then is written so.
Json mean_json(double value) {
  const std::int64_t whole = analyze::whole_number(value);
  return std::abs(value - static_cast<double>(whole)) <= 1e-12 * std::abs(value) ? Json(whole)
                                                                                 : Json(value);
}

Json collective_json(const analyze::CollectiveUse& use) {
  return {{"op", use.op},
          {"dtype", text_or_null(use.dtype)},
          {"calls", mean_json(use.calls)},
          {"bytes", mean_json(use.bytes)}};
}

Json rank_json(const analyze::RankSummary& rank) {
  return {{"rank", rank.rank},
          {"host", text_or_null(rank.host)},
          {"status", store::name_of(rank.state.status)},
          {"last_step", rank.state.last_step},
          {"time", time_json(rank.throughput.time)},
          {"tokens", tokens_json(rank.throughput)},
          {"memory", memory_json(rank.memory)},
          {"collectives", list_of(rank.collectives, collective_json)}};
}

Json gap_json(const store::GapNote& gap) { return {{"what", gap.what}, {"why", gap.why}}; }

}  // namespace

std::string summary_json(const analyze::Summary& summary) {
  const analyze::Throughput& work = summary.throughput;
  const std::optional<store::ModelNote>& model = summary.model;
  Json json = Json::object();
  json["schema"] = kSchema;
  json["run_id"] = summary.run_id;
  json["status"] = store::name_of(summary.status);
  json["world_size"] = summary.world_size;
  json["attempts"] = list_of(summary.attempts, attempt_json);
  json["steps"] = {{"count", summary.steps.count},
                   {"redone", summary.steps.redone},
                   {"skipped", summary.steps.skipped},
                   {"median_s", or_null(summary.steps.median_s)}};
  json["time"] = time_json(work.time);
  json["time"]["launch_s"] = or_null(summary.launch_s);
  json["samples"] = {{"count", or_null(work.counts.samples)},
                     {"per_second", or_null(work.samples_per_second())}};
  json["tokens"] = tokens_json(work);
  json["model"] = {
      {"parameters", or_null(model, &store::ModelNote::parameters)},
      {"trainable_parameters", or_null(model, &store::ModelNote::trainable_parameters)}};
  json["memory"] = memory_json(summary.memory);
  json["system"] = system_json(summary.system);
  json["flops"] = {{"total", nullptr}, {"per_second", nullptr}, {"mfu", nullptr}};
  json["collectives"] = list_of(summary.collectives, collective_json);
  json["ranks"] = list_of(summary.ranks, rank_json);
  json["missing_ranks"] = summary.missing_ranks;
  json["findings"] = list_of(summary.findings, finding_json);
  json["scans"] = list_of(summary.scans, scan_json);
  json["artifacts"] = artifacts_json(summary.artifacts);
  json["command"] = summary.command;
  json["launch_command"] = summary.launch_s ? Json(summary.launch_command) : Json();
  json["environment"] = parse_json(summary.environment_json, kMaxConfigDepth).value_or(Json());
  json["config"] = parse_json(summary.config_json, kMaxConfigDepth).value_or(Json::object());
  json["gaps"] = list_of(summary.gaps, gap_json);
  add_devices(json, summary);
  add_flops(json, summary);
  return dump_json(json, 2);
}

}  // namespace stepscope::present
