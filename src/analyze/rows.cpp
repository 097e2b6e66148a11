#include "analyze/rows.hpp"

#include <algorithm>

#include "analyze/step_extras.hpp"
#include "analyze/throughput.hpp"

namespace stepscope::analyze {
namespace {

using store::SampleField;
using store::StepField;

constexpr std::size_t kMaxHeldSteps = 4096;

template <class Number>
void put(Row& row, std::string_view name, std::optional<Number> value) {
  if (value)
    row.points.push_back({std::string(kOwnPrefix).append(name), static_cast<double>(*value)});
}

void put(Row& row, std::string_view name, double value) { put(row, name, std::optional(value)); }

void put_phase(Row& row, std::string_view phase, std::int64_t ns) {
  put(row, "phase/" + std::string(phase) + "_s", to_seconds(ns));
}

void put_work(Row& row, const store::StepFigures& figures, const store::ProcessLog& log) {
  put(row, "step_s", to_seconds(duration_ns(figures)));
  for (store::PhaseId phase = 0; phase < store::kStepPhaseCount; ++phase) {
    put_phase(row, store::kPhaseNames[phase], figures.or_zero(store::time_field(phase)));
  }
  const Throughput work = as_one_of(throughput_of(figures), log.ranks_per_batch());
  put(row, "tokens/slots", work.counts.slots);
  put(row, "tokens/real", work.counts.real);
  put(row, "tokens/supervised", work.counts.supervised);
  put(row, "tokens/per_second_per_device", work.tokens_per_second_per_device());
  put(row, "samples/per_second_per_device", work.samples_per_second_per_device());
  // One rank's records give the whole job's rate only if it is the whole job.
  if (log.process.world_size == 1) put(row, "tokens/per_second", work.tokens_per_second());
}

void put_memory(Row& row, const store::BytesByCategory& bytes, bool has_categories) {
  put(row, "memory/peak_bytes", static_cast<double>(store::total(bytes)));
  for (std::size_t i = 0; has_categories && i < bytes.size(); ++i) {
    put(row, "memory/" + std::string(store::kCategoryNames[i]) + "_bytes",
        static_cast<double>(bytes[i]));
  }
}

void put_device(Row& row, const store::DeviceSample& sample) {
  using store::DeviceField;
  const auto over = [&sample](DeviceField field, double unit) {
    const std::optional<std::int64_t> value = sample.figures.get(field);
    return value ? std::optional(static_cast<double>(*value) / unit) : std::nullopt;
  };
  put(row, "device/utilization", over(DeviceField::utilization_percent, 100));
  put(row, "device/power_w", over(DeviceField::power_mw, 1000));
  put(row, "device/temperature_c", sample.figures.get(DeviceField::temperature_c));
  put(row, "device/reserved_bytes", sample.figures.get(DeviceField::reserved_bytes));
  put(row, "device/used_bytes", sample.figures.get(DeviceField::used_bytes));
}

/// How much a counter grew in a second, over `unit`.
std::optional<double> rate_of(SampleField field, const store::Sample& from, const store::Sample& to,
                              double unit = 1) {
  const std::optional<std::int64_t> first = from.figures.get(field);
  const std::optional<std::int64_t> last = to.figures.get(field);
  const double seconds = to_seconds(to.time_ns) - to_seconds(from.time_ns);
  if (!first || !last || *first < 0 || *last < *first || seconds <= 0) return std::nullopt;
  return static_cast<double>(*last - *first) / unit / seconds;
}

}  // namespace

RowBuilder::RowBuilder(const store::LogFile& file, Entries& out) : out_(out), held_(1) {
  log_.process.attempt = file.attempt;
  log_.process.rank = file.rank;
}

template <class Record, class... Others>
void RowBuilder::add_as(const store::RawRecord& raw) {
  if (raw.is<Record>()) {
    if (const std::optional<Record> record = raw.as<Record>()) take(*record);
  } else if constexpr (sizeof...(Others) > 0) {
    add_as<Others...>(raw);
  }
}

void RowBuilder::add(const store::RawRecord& raw) {
  add_as<store::Values, store::Step, store::Amendment, store::Memory, store::Span, store::Sample,
         store::SeriesGroup, store::PhaseName, store::Note, store::Collectives, store::JobWindow,
         store::Traits, store::Processor, store::DeviceSample>(raw);
}

void RowBuilder::take(const store::Note& note) {
  if (note.kind == store::kConfigKind) {
    log_.config_json = note.json;
  } else if (auto process = store::from_note<store::ProcessNote>(note)) {
    process->attempt = log_.process.attempt;
    process->rank = log_.process.rank;
    log_.process = std::move(*process);
    log_.last_seen_ns = log_.process.opened_ns;
    latest_step_ = log_.process.resumed_from_step;
    held_.front().number = latest_step_;
    held_.front().time_ns = log_.process.opened_ns;
  } else if (auto source = store::from_note<store::MemoryNote>(note)) {
    log_.memory_source = std::move(source);
  } else if (auto end = store::from_note<store::EndNote>(note)) {
    log_.end = std::move(end);
  } else if (auto artifact = store::artifact_from_note(note)) {
    if (artifact->awaits_digests) {
      awaiting_digests_[artifact->id] = *artifact;
    } else {
      awaiting_digests_.erase(artifact->id);
      out_.artifacts.push_back({log_.process.attempt, log_.process.rank, std::move(*artifact)});
    }
  }
}

void RowBuilder::take(const store::PhaseName& name) { log_.named_phases[name.id] = name.name; }

void RowBuilder::take(const store::SeriesGroup& group) { groups_[group.id] = group.names; }

void RowBuilder::take(const store::Values& values) {
  const auto group = groups_.find(values.group);
  if (group == groups_.end()) return;
  Row row = row_at(values.step, values.time_ns());
  for (std::size_t i = 0; i < std::min(values.size(), group->second.size()); ++i) {
    row.points.push_back({group->second[i], values.at(i)});
  }
  latest_step_ = std::max(latest_step_, values.step);
  if (!row.points.empty()) out_.rows.push_back(std::move(row));
}

void RowBuilder::take(const store::Step& step) {
  if (step.outcome == store::StepOutcome::unfinished) return;
  held_.push_back({.number = step.number,
                   .time_ns = std::max(step.end_ns, step.begin_ns),
                   .skipped = step.outcome == store::StepOutcome::skipped,
                   .figures = step.figures});
  // A step that took no time is still a step.
  held_.back().figures.add(StepField::other_ns, 0);
  latest_step_ = std::max(latest_step_, step.number);
  release_all_but(kMaxHeldSteps);
}

void RowBuilder::take(const store::Amendment& amendment) {
  if (HeldStep* step = find_held(amendment.number)) step->figures.add(amendment.figures);
}

void RowBuilder::take(const store::Span& span) {
  std::int64_t& ns = held_.back().outside_ns[span.phase];
  ns = wrapping_add(ns, span.duration_ns);
}

void RowBuilder::take(const store::Memory& memory) {
  const store::Memory* whole = step_memory_.add(memory);
  if (whole == nullptr || !log_.has_memory()) return;
  if (HeldStep* step = find_held(memory.step)) step->memory = whole->at_peak;
}

void RowBuilder::take(const store::Collectives& collectives) {
  communication_[collectives.step].add(collectives);
  if (communication_.size() > 2 * kMaxHeldSteps) communication_.erase(communication_.begin());
}

void RowBuilder::take(const store::JobWindow& window) {
  Row row = row_at(window.last_step, window.time_ns);
  const Throughput job = throughput_of(window);
  put(row, "ranks_seen", static_cast<double>(window.ranks));
  const int world_size = log_.process.world_size;
  put(row, "tokens/per_second", over_job(job.tokens_per_second_per_device(), world_size));
  put(row, "samples/per_second", over_job(job.samples_per_second_per_device(), world_size));
  if (window.peak_bytes > 0)
    put(row, "memory/job_peak_bytes", static_cast<double>(window.peak_bytes));
  out_.rows.push_back(std::move(row));
}

void RowBuilder::take(const store::Sample& sample) {
  log_.last_seen_ns = std::max(log_.last_seen_ns, sample.time_ns);
  // A step's late figures are in by the end of the next one, and its memory a moment after that.
  const auto is_settled = [&](const HeldStep& next) {
    constexpr std::int64_t kSettlingNs = 500'000'000;
    return wrapping_add(next.time_ns, kSettlingNs) <= sample.time_ns;
  };
  while (held_.size() > 1 && is_settled(held_[1])) release_all_but(held_.size() - 1);
  if (std::exchange(sampled_step_, latest_step_) == latest_step_) return;

  Row row = row_at(latest_step_, sample.time_ns);
  put(row, "system/process_bytes", sample.figures.get(SampleField::rss_bytes));
  put(row, "system/memory_used_bytes", sample.figures.get(SampleField::memory_used_bytes));
  put(row, "system/memory_limit_bytes", sample.figures.get(SampleField::memory_limit_bytes));
  put(row, "system/dropped_records", sample.figures.get(SampleField::dropped_records));
  put_device(row, std::exchange(device_sample_, {}));
  if (const std::optional<store::Sample> from = std::exchange(reported_sample_, sample)) {
    put(row, "system/cpu_cores", rate_of(SampleField::cpu_ns, *from, sample, 1e9));
    put(row, "system/read_bytes_per_second", rate_of(SampleField::read_bytes, *from, sample));
    put(row, "system/written_bytes_per_second", rate_of(SampleField::written_bytes, *from, sample));
  }
  if (!row.points.empty()) out_.rows.push_back(std::move(row));
}

void RowBuilder::finish() {
  release_all_but(0);
  for (auto& [id, note] : std::exchange(awaiting_digests_, {})) {
    out_.artifacts.push_back({log_.process.attempt, log_.process.rank, std::move(note)});
  }
}

RowBuilder::HeldStep* RowBuilder::find_held(std::int64_t number) {
  const auto found = std::ranges::find(held_.rbegin(), held_.rend(), number, &HeldStep::number);
  return found == held_.rend() || found->figures.empty() ? nullptr : &*found;
}

void RowBuilder::release_all_but(std::size_t count) {
  for (; held_.size() > count; held_.pop_front()) {
    Row row = row_of(held_.front());
    communication_.erase(held_.front().number);
    if (!row.points.empty()) out_.rows.push_back(std::move(row));
  }
}

Row RowBuilder::row_at(std::int64_t step, std::int64_t time_ns) const {
  return {log_.process.attempt, step, wrapping_add(log_.process.wall_ns, time_ns)};
}

Row RowBuilder::row_of(const HeldStep& step) const {
  Row row = row_at(step.number, step.time_ns);
  if (!step.figures.empty()) {
    put_work(row, step.figures, log_);
    const auto found = communication_.find(step.number);
    const StepExtras extras =
        extras_of(step.figures, found != communication_.end() ? &found->second : nullptr, log_);
    for (std::size_t i = 0; i < extras.size(); ++i) put(row, kStepExtraNames[i], extras[i]);
  }
  if (step.skipped) put(row, "skipped", 1);
  for (const auto& [phase, ns] : step.outside_ns) put_phase(row, log_.phase_name(phase), ns);
  if (step.memory) put_memory(row, *step.memory, log_.has_categories());
  return row;
}

}  // namespace stepscope::analyze
