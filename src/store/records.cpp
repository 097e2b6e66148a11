#include "store/records.hpp"

#include <limits>

#include "base/limits.hpp"

namespace stepscope::store {
namespace {

constexpr std::size_t kMaxListItems = 4096;

template <class Enum>
void append_enum(std::string& out, Enum value) {
  append_varint(out, static_cast<std::uint64_t>(value));
}

std::uint64_t read_up_to(Cursor& in, std::uint64_t largest) {
  const std::uint64_t value = in.varint();
  if (value <= largest) return value;
  in.fail();
  return 0;
}

template <class Enum>
Enum read_enum(Cursor& in, Enum last) {
  return static_cast<Enum>(read_up_to(in, static_cast<std::uint64_t>(last)));
}

std::uint32_t read_id(Cursor& in) {
  return static_cast<std::uint32_t>(read_up_to(in, std::numeric_limits<std::uint32_t>::max()));
}

std::string read_name(Cursor& in) {
  const std::string_view name = in.text();
  if (name.size() <= kMaxNameBytes) return std::string(name);
  in.fail();
  return {};
}

// The list ends its record, and is left out when it is empty.
void append_named_times(std::string& out, const std::vector<NamedTime>& times) {
  if (times.empty()) return;
  append_varint(out, times.size());
  for (const NamedTime& time : times) {
    append_varint(out, time.phase);
    append_int(out, time.ns);
  }
}

void read_named_times(Cursor& in, std::vector<NamedTime>& times) {
  if (in.rest().empty()) return;
  times.resize(read_up_to(in, kMaxListItems));
  for (NamedTime& time : times) {
    time.phase = read_id(in);
    time.ns = in.integer();
  }
}

}  // namespace

std::int64_t duration_ns(const StepFigures& figures) {
  std::int64_t sum = 0;
  for (PhaseId phase = 0; phase < kStepPhaseCount; ++phase) {
    sum = wrapping_add(sum, figures.or_zero(time_field(phase)));
  }
  return sum;
}

void frame(std::string& out, std::size_t start, RecordType type) {
  char prefix[1 + kMaxVarintBytes] = {static_cast<char>(type)};
  const char* end = put_varint(prefix + 1, out.size() - start);
  out.insert(start, prefix, static_cast<std::size_t>(end - prefix));
}

void encode(std::string& body, const Note& record) {
  append_text(body, record.kind);
  append_text(body, record.json);
}

void decode(Cursor& body, Note& record) {
  record.kind = read_name(body);
  record.json = body.text();
}

void encode(std::string& body, const PhaseName& record) {
  append_varint(body, record.id);
  append_text(body, record.name);
  if (record.in_step) append_varint(body, 1);
}

void decode(Cursor& body, PhaseName& record) {
  record.id = read_id(body);
  record.name = read_name(body);
  record.in_step = !body.rest().empty() && body.varint() == 1;
}

void encode(std::string& body, const SeriesGroup& record) {
  append_varint(body, record.id);
  append_varint(body, record.names.size());
  for (const std::string& name : record.names) append_text(body, name);
}

void decode(Cursor& body, SeriesGroup& record) {
  record.id = static_cast<std::uint32_t>(read_up_to(body, kMaxSeriesGroups - 1));
  record.names.resize(read_up_to(body, kMaxValuesPerRecord));
  for (std::string& name : record.names) name = read_name(body);
}

void decode(Cursor& body, Values& record) {
  record.group = read_id(body);
  record.step = body.integer();
  record.time_us = body.integer();
  record.doubles = body.rest();
}

void encode(std::string& body, const Step& record) {
  append_int(body, record.number);
  append_enum(body, record.outcome);
  append_int(body, record.begin_ns);
  append_figures(body, record.figures);
  append_int(body, record.end_ns - record.begin_ns);
  append_named_times(body, record.named);
}

void decode(Cursor& body, Step& record) {
  record.number = body.integer();
  record.outcome = read_enum(body, StepOutcome::unfinished);
  record.begin_ns = body.integer();
  record.figures.read(body);
  record.end_ns = wrapping_add(record.begin_ns, body.integer());
  read_named_times(body, record.named);
}

void encode(std::string& body, const Amendment& record) {
  append_int(body, record.number);
  append_figures(body, record.figures);
  append_named_times(body, record.named);
}

void decode(Cursor& body, Amendment& record) {
  record.number = body.integer();
  record.figures.read(body);
  read_named_times(body, record.named);
}

void encode(std::string& body, const Settled& record) { append_int(body, record.step); }

void decode(Cursor& body, Settled& record) { record.step = body.integer(); }

void encode(std::string& body, const Span& record) {
  append_varint(body, record.phase);
  append_int(body, record.begin_ns);
  append_int(body, record.duration_ns);
}

void decode(Cursor& body, Span& record) {
  record.phase = read_id(body);
  record.begin_ns = body.integer();
  record.duration_ns = body.integer();
}

void encode(std::string& body, const Mark& record) {
  append_int(body, record.step);
  append_varint(body, record.phase);
  append_int(body, record.time_ns);
}

void decode(Cursor& body, Mark& record) {
  record.step = body.integer();
  record.phase = read_id(body);
  record.time_ns = body.integer();
}

// Each category is its maximum and two distances below it, which are mostly zero and take a byte.
void encode(std::string& body, const Memory& record) {
  append_enum(body, record.window);
  append_int(body, record.step);
  append_int(body, record.peak_step - record.step);
  append_varint(body, record.peak_phase);
  for (std::size_t category = 0; category < record.max.size(); ++category) {
    append_int(body, record.max[category]);
    append_int(body, record.at_peak[category] - record.max[category]);
    append_int(body, record.at_end[category] - record.max[category]);
  }
}

void decode(Cursor& body, Memory& record) {
  record.window = read_enum(body, MemoryWindow::provisional);
  record.step = body.integer();
  record.peak_step = wrapping_add(record.step, body.integer());
  record.peak_phase = read_id(body);
  Cursor in = body;  // A copy stays in registers.
  for (std::size_t category = 0; category < record.max.size(); ++category) {
    const std::int64_t max = record.max[category] = in.integer();
    record.at_peak[category] = wrapping_add(max, in.integer());
    record.at_end[category] = wrapping_add(max, in.integer());
  }
  body = in;
}

void encode(std::string& body, const LargestBlocks& record) {
  append_varint(body, record.blocks.size());
  for (const LargeBlock& block : record.blocks) {
    append_int(body, block.bytes);
    append_enum(body, block.category);
    append_varint(body, block.birth_phase);
  }
}

void decode(Cursor& body, LargestBlocks& record) {
  record.blocks.resize(read_up_to(body, kMaxListItems));
  for (LargeBlock& block : record.blocks) {
    block.bytes = body.integer();
    block.category = read_enum(body, Category::other);
    block.birth_phase = read_id(body);
  }
}

void encode(std::string& body, const Sample& record) {
  append_int(body, record.time_ns);
  append_figures(body, record.figures);
}

void decode(Cursor& body, Sample& record) {
  record.time_ns = body.integer();
  record.figures.read(body);
}

void encode(std::string& body, const Position& record) {
  append_int(body, record.step);
  append_varint(body, record.phase);
  append_int(body, record.since_ns);
  append_int(body, record.micro_batch);
  append_varint(body, record.batch_shape.size());
  for (const std::int64_t size : record.batch_shape) append_int(body, size);
}

void decode(Cursor& body, Position& record) {
  record.step = body.integer();
  record.phase = read_id(body);
  record.since_ns = body.integer();
  record.micro_batch = body.integer();
  record.batch_shape.resize(read_up_to(body, kMaxListItems));
  for (std::int64_t& size : record.batch_shape) size = body.integer();
}

void encode(std::string& body, const Traits& record) { append_figures(body, record.figures); }

void decode(Cursor& body, Traits& record) { record.figures.read(body); }

}  // namespace stepscope::store
