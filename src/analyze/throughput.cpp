#include "analyze/throughput.hpp"

#include <algorithm>
#include <map>

#include "analyze/communication.hpp"

namespace stepscope::analyze {
namespace {

using store::PhaseId;
using store::StepField;

std::optional<double> rate(std::optional<std::int64_t> count, double seconds) {
  if (!count || seconds <= 0) return std::nullopt;
  return static_cast<double>(*count) / seconds;
}

TokenCounts counts_of(const store::StepFigures& figures) {
  return {figures.get(StepField::samples), figures.get(StepField::slots),
          figures.get(StepField::real_tokens), figures.get(StepField::supervised_tokens)};
}

}  // namespace

double Time::in_steps_s() const {
  double seconds = 0;
  for (const PhaseTime& phase : phases) seconds += phase.inside_steps ? phase.seconds : 0;
  return seconds;
}

double Time::of(std::string_view phase) const {
  const auto found = std::ranges::find(phases, phase, &PhaseTime::name);
  return found != phases.end() ? found->seconds : 0;
}

std::optional<double> Throughput::samples_per_second() const {
  return rate(counts.samples, time.in_steps_s());
}

std::optional<double> Throughput::samples_per_second_per_device() const {
  return rate(counts.samples, device_seconds);
}

std::optional<double> Throughput::tokens_per_second() const {
  return rate(counts.real, time.in_steps_s());
}

std::optional<double> Throughput::tokens_per_second_per_device() const {
  return rate(counts.real, device_seconds);
}

std::optional<double> Throughput::end_to_end_tokens_per_second() const {
  return rate(counts.real, time.wall_s);
}

Throughput throughput_of(const store::ProcessLog& log, std::int64_t end_ns) {
  store::StepFigures totals;
  for (const store::Step& step : log.steps) totals.add(step.figures);

  std::map<PhaseId, std::int64_t> ns;
  for (PhaseId phase = 0; phase < store::kPhaseNames.size(); ++phase) {
    ns[phase] = store::is_inside_step(phase) ? totals.or_zero(store::time_field(phase)) : 0;
  }
  std::int64_t booked_ns = duration_ns(totals);
  for (const store::Span& span : log.spans) {
    ns[span.phase] = wrapping_add(ns[span.phase], span.duration_ns);
    booked_ns = wrapping_add(booked_ns, span.duration_ns);
  }

  // A live or killed process has time that no record holds yet. The last mark tells the phase of
  // the end of it. The rest was earlier in the open step, or is in records that were lost.
  booked_ns = std::max<std::int64_t>(booked_ns, 0);
  const std::int64_t wall_ns = std::max(end_ns, booked_ns);
  const store::Position position = log.position.value_or(store::Position{});
  const bool closed = log.end && log.end->status == Status::finished;
  const std::int64_t since_ns =
      closed ? wall_ns : std::clamp(position.since_ns, booked_ns, wall_ns);
  const bool stepped = !log.steps.empty() || store::is_inside_step(position.phase);
  const PhaseId earlier = stepped ? store::id_of(Phase::other) : position.phase;
  ns[earlier] = wrapping_add(ns[earlier], since_ns - booked_ns);
  ns[position.phase] = wrapping_add(ns[position.phase], wall_ns - since_ns);

  Throughput result;
  result.time.wall_s = to_seconds(wall_ns);
  for (const auto& [phase, duration] : ns) {
    result.time.phases.push_back(
        {log.phase_name(phase), to_seconds(duration), store::is_inside_step(phase)});
  }
  result.device_seconds = result.time.in_steps_s();
  result.counts = counts_of(totals);
  add_communication_time(result.time, log);
  return result;
}

Throughput throughput_of(const store::StepFigures& steps) {
  const double seconds = to_seconds(duration_ns(steps));
  return {{seconds, {{"steps", seconds, /*inside_steps=*/true}}}, counts_of(steps), seconds};
}

Throughput throughput_of(const store::JobWindow& window) {
  Throughput job = throughput_of(window.figures);
  merge_ranks(job, window.ranks, window.ranks_per_batch);
  return job;
}

Throughput as_one_of(Throughput rank, std::int64_t ranks_per_batch) {
  rank.device_seconds *= static_cast<double>(ranks_per_batch);
  return rank;
}

void accumulate(Throughput& total, const Throughput& part) {
  total.time.wall_s += part.time.wall_s;
  total.device_seconds += part.device_seconds;
  for (const PhaseTime& phase : part.time.phases) {
    const auto same = std::ranges::find(total.time.phases, phase.name, &PhaseTime::name);
    if (same == total.time.phases.end()) {
      total.time.phases.push_back(phase);
    } else {
      same->seconds += phase.seconds;
    }
  }
  for (const auto member : {&Time::communication_s, &Time::exposed_communication_s}) {
    if (const std::optional<double> seconds = part.time.*member) {
      total.time.*member = (total.time.*member).value_or(0) + *seconds;
    }
  }
  add_known(total.counts.samples, part.counts.samples);
  add_known(total.counts.slots, part.counts.slots);
  add_known(total.counts.real, part.counts.real);
  add_known(total.counts.supervised, part.counts.supervised);
}

void merge_ranks(Throughput& total, std::int64_t ranks, std::int64_t ranks_per_batch) {
  Time& time = total.time;
  const auto count = static_cast<double>(ranks);
  time.wall_s /= count;
  for (PhaseTime& phase : time.phases) phase.seconds /= count;
  for (std::optional<double>* seconds : {&time.communication_s, &time.exposed_communication_s}) {
    if (*seconds) **seconds /= count;
  }
  TokenCounts& counts = total.counts;
  for (auto* sum : {&counts.samples, &counts.slots, &counts.real, &counts.supervised}) {
    if (*sum) **sum /= ranks_per_batch;
  }
}

}  // namespace stepscope::analyze
