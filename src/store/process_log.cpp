#include "store/process_log.hpp"

#include <algorithm>

#include "base/limits.hpp"
#include "store/record_reader.hpp"

namespace stepscope::store {
namespace {

/// How many steps back an amendment is looked for.
constexpr std::size_t kAmendmentReach = 4096;

void saw_time(ProcessLog& log, std::int64_t time_ns) {
  log.last_seen_ns = std::max(log.last_seen_ns, time_ns);
}

void saw_drops(ProcessLog& log, std::int64_t count) {
  log.dropped_records = std::max(log.dropped_records, count);
}

void add(ProcessLog& log, Note&& note) {
  if (note.kind == kConfigKind) {
    log.config_json = std::move(note.json);
  } else if (note.kind == kEnvironmentKind) {
    log.environment_json = std::move(note.json);
  } else if (auto process = from_note<ProcessNote>(note)) {
    log.process = std::move(*process);
    saw_time(log, log.process.opened_ns);
  } else if (auto model = from_note<ModelNote>(note)) {
    log.model = std::move(model);
  } else if (auto source = from_note<MemoryNote>(note)) {
    log.memory_source = std::move(source);
  } else if (auto gap = from_note<GapNote>(note)) {
    log.gaps.push_back(std::move(*gap));
  } else if (auto checkpoint = from_note<CheckpointNote>(note)) {
    log.checkpoints.push_back(*checkpoint);
  } else if (auto end = from_note<EndNote>(note)) {
    saw_time(log, end->time_ns);
    saw_drops(log, end->dropped_records);
    log.end = std::move(end);
  } else if (auto artifact = artifact_from_note(note)) {
    log.artifacts[artifact->id] = std::move(*artifact);
  }
}

void add(ProcessLog& log, PhaseName&& name) { log.named_phases[name.id] = std::move(name.name); }

void add(ProcessLog& log, const Values& values) {
  saw_time(log, values.time_ns());
  log.losses.add(values);
}

void add(ProcessLog& log, const SeriesGroup& group) { log.losses.add(group); }

void add(ProcessLog& log, const Traits& traits) { log.add_traits(traits); }

void add(ProcessLog& log, CollectiveKind&& kind) {
  log.collectives.kinds[kind.id] = std::move(kind);
}

void add(ProcessLog& log, ScannedModules&& scan) {
  log.scanned_modules[scan.step] = std::move(scan);
}

// A step that is too long for one window has several.
void add(ProcessLog& log, ScannedMemory&& scan) {
  ScannedMemory& highest = log.scanned_memory[scan.step];
  if (scan.peak_bytes >= highest.peak_bytes) highest = std::move(scan);
}

void add(ProcessLog& log, const Amendment& amendment) {
  const auto oldest =
      log.steps.rbegin() + static_cast<std::ptrdiff_t>(std::min(log.steps.size(), kAmendmentReach));
  const auto step = std::ranges::find(log.steps.rbegin(), oldest, amendment.number, &Step::number);
  if (step != oldest) step->figures.add(amendment.figures);
}

void add(ProcessLog& log, const Span& span) { log.spans.push_back(span); }

void add(ProcessLog& log, const Mark& mark) { log.marks.push_back(mark); }

void add(ProcessLog& log, const Memory& memory) {
  if (!log.memory.empty() && log.memory.back().window == MemoryWindow::provisional) {
    log.memory.pop_back();
    log.largest_blocks.erase(log.memory.size());
  }
  log.memory.push_back(memory);
}

void add(ProcessLog& log, LargestBlocks&& largest) {
  if (!log.memory.empty()) log.largest_blocks[log.memory.size() - 1] = std::move(largest);
}

void add(ProcessLog& log, const Sample& sample) {
  saw_time(log, sample.time_ns);
  saw_drops(log, sample.figures.or_zero(SampleField::dropped_records));
  log.samples.push_back(sample);
}

void add(ProcessLog& log, Position&& position) {
  saw_time(log, position.since_ns);
  log.position = std::move(position);
}

// These two come with every step, so they are decoded with no copy and no allocation.
bool add_step(ProcessLog& log, const RawRecord& raw) {
  if (raw.into(log.steps.emplace_back())) return true;
  log.steps.pop_back();
  return false;
}

bool add_collectives(ProcessLog& log, const RawRecord& raw, Collectives& scratch) {
  scratch.times = {};
  if (!raw.into(scratch)) return false;
  log.collectives.add(scratch);
  return true;
}

/// False if the record has one of these types and is malformed.
template <class Record, class... Others>
bool add_raw(ProcessLog& log, const RawRecord& raw) {
  if (raw.is<Record>()) {
    Record record;
    if (!raw.into(record)) return false;
    add(log, std::move(record));
    return true;
  }
  if constexpr (sizeof...(Others) > 0) return add_raw<Others...>(log, raw);
  return log.device.add(raw) && log.flops.add(raw);
}

/// Every view then shows the totals, and claims nothing about what they are made of.
void forget_categories(ProcessLog& log) {
  const auto as_other = [](BytesByCategory& bytes) {
    const std::int64_t sum = total(bytes);
    bytes = {};
    bytes[index_of(Category::other)] = sum;
  };
  for (Memory& window : log.memory) {
    as_other(window.at_peak);
    as_other(window.at_end);
    window.max = window.at_peak;
  }
  log.largest_blocks.clear();
  log.scanned_memory.clear();
}

template <class Item>
void take_room(std::vector<Item>& list, std::vector<Item>& spent) {
  list.swap(spent);
  list.clear();
}

}  // namespace

void ProcessLog::add_traits(Traits later) {
  traits.for_each([&later](Trait trait, std::int64_t value) {
    if (!later.figures.get(trait)) later.figures.add(trait, value);
  });
  traits = later.figures;
}

std::string ProcessLog::phase_name(PhaseId phase) const {
  if (phase < kPhaseNames.size()) return std::string(kPhaseNames[phase]);
  const auto found = named_phases.find(phase);
  return found != named_phases.end() ? found->second : "phase " + std::to_string(phase);
}

ProcessLog read_process_log(const LogFile& file, ProcessLog spent) {
  ProcessLog log;
  take_room(log.steps, spent.steps);
  take_room(log.memory, spent.memory);
  take_room(log.samples, spent.samples);
  take_room(log.collectives.steps, spent.collectives.steps);
  take_room(log.device.samples, spent.device.samples);
  RecordReader reader(file.path);
  std::uint64_t malformed = 0;
  Collectives collectives;
  while (const std::optional<RawRecord> raw = reader.next()) {
    const bool is_whole = raw->is<Step>() ? add_step(log, *raw)
                          : raw->is<Collectives>()
                              ? add_collectives(log, *raw, collectives)
                              : add_raw<Values, Amendment, Memory, Span, Sample, Position, Mark,
                                        LargestBlocks, PhaseName, Note, SeriesGroup, Traits,
                                        ScannedModules, ScannedMemory, CollectiveKind>(log, *raw);
    if (!is_whole) ++malformed;
  }
  if (const std::optional<RingSnapshot>& ring = reader.ring()) {
    if (!log.end) add(log, Position(ring->position()));
    saw_drops(log, ring->dropped_records());
  }
  if (!log.has_categories()) forget_categories(log);
  log.damage = reader.damage();
  log.damage.malformed_records += malformed;
  log.process.attempt = file.attempt;
  log.process.rank = file.rank;
  int& world_size = log.process.world_size;
  if (world_size <= file.rank || world_size > kMaxWorldSize) world_size = file.rank + 1;
  return log;
}

}  // namespace stepscope::store
