#include "store/job_records.hpp"

#include <algorithm>

#include "base/limits.hpp"

namespace stepscope::store {
namespace {

/// How many steps back a late record is put in its place. It bounds the cost of a forged file.
constexpr std::ptrdiff_t kLateRecordReach = 4096;

[[gnu::always_inline]] inline std::uint32_t read_kind(Cursor& body) {
  const std::uint64_t id = body.varint();
  if (id >= kMaxCollectiveKinds) body.fail();
  return static_cast<std::uint32_t>(id);
}

}  // namespace

void encode(std::string& body, const CollectiveKind& record) {
  append_varint(body, record.id);
  append_text(body, record.op);
  append_text(body, record.function);
  append_text(body, record.dtype);
}

void decode(Cursor& body, CollectiveKind& record) {
  record.id = read_kind(body);
  for (std::string* name : {&record.op, &record.function, &record.dtype}) {
    *name = body.text().substr(0, kMaxNameBytes);
  }
}

void encode(std::string& body, const Collectives& record) {
  append_int(body, record.step);
  append_figures(body, record.times);
  append_varint(body, record.calls.size());
  for (const CollectiveCalls& calls : record.calls) {
    append_varint(body, calls.kind);
    append_int(body, calls.count);
    append_int(body, calls.bytes);
    append_int(body, calls.input_elements);
  }
}

void decode(Cursor& body, Collectives& record) {
  record.step = body.integer();
  record.times.read(body);
  const std::size_t count = body.count();
  if (count > kMaxCallsPerRecord) return body.fail();
  record.calls.resize(count);
  Cursor in = body;  // A copy stays in registers.
  for (CollectiveCalls& calls : record.calls) {
    calls.kind = read_kind(in);
    calls.count = in.integer();
    calls.bytes = in.integer();
    calls.input_elements = in.integer();
  }
  body = in;
}

void encode(std::string& body, const JobWindow& record) {
  append_int(body, record.last_step);
  append_int(body, record.time_ns);
  append_int(body, record.ranks);
  append_int(body, record.ranks_per_batch);
  append_int(body, record.peak_bytes);
  append_figures(body, record.figures);
}

void decode(Cursor& body, JobWindow& record) {
  record.last_step = body.integer();
  record.time_ns = body.integer();
  record.ranks = body.integer();
  record.ranks_per_batch = body.integer();
  record.peak_bytes = body.integer();
  record.figures.read(body);
  for (const std::int64_t count : {record.ranks, record.ranks_per_batch}) {
    if (count < 1 || count > kMaxWorldSize) body.fail();
  }
}

void StepCommunication::add(const Collectives& record) {
  times.add(record.times);
  for (const CollectiveCalls& calls : record.calls) bytes = wrapping_add(bytes, calls.bytes);
}

void CollectiveLog::add(const Collectives& record) {
  for (const CollectiveCalls& calls : record.calls) {
    CollectiveCalls& total = totals[calls.kind];
    total.count = wrapping_add(total.count, calls.count);
    total.bytes = wrapping_add(total.bytes, calls.bytes);
    if (calls.input_elements != 0) sized[record.step].push_back(calls);
  }
  if (steps.empty() || steps.back().step < record.step) steps.emplace_back().step = record.step;
  auto place = steps.end();
  while (place != steps.begin() && (place - 1)->step >= record.step) {
    if (steps.end() - --place > kLateRecordReach) return;
  }
  if (place == steps.end() || place->step != record.step)
    place = steps.insert(place, {record.step});
  place->add(record);
}

const StepCommunication* CollectiveLog::of_step(std::int64_t step) const {
  if (steps.empty()) return nullptr;
  // Nearly always every step has one.
  const auto offset = static_cast<std::size_t>(step) - static_cast<std::size_t>(steps.front().step);
  if (offset < steps.size() && steps[offset].step == step) return &steps[offset];
  const auto found = std::ranges::lower_bound(steps, step, {}, &StepCommunication::step);
  return found != steps.end() && found->step == step ? &*found : nullptr;
}

}  // namespace stepscope::store
