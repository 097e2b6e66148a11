// The records of a log file, each with its encoder and decoder. docs/format.md is the reference.
//
//   record = type (varint) | body length (varint) | body
//
// The format grows without a new version in three ways: a new type, a new field at the end of a
// body, or a new bit in a Figures mask. Readers pass over all three. Numbers are never reused.
// Times are nanoseconds on the process's monotonic clock since its attempt began.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/encoding.hpp"
#include "store/figures.hpp"
#include "store/vocabulary.hpp"

namespace stepscope::store {

enum class RecordType : std::uint8_t {
  note = 1,
  phase_name = 2,
  series_group = 3,
  values = 4,
  step = 5,
  amendment = 6,
  span = 7,
  mark = 8,
  memory = 9,
  largest_blocks = 10,
  sample = 11,
  position = 12,
  traits = 13,
  scanned_modules = 14,
  scanned_memory = 15,
  collective_kind = 16,
  collectives = 17,
  // 18 to 21 are in device_records.hpp, and 22 and 23 in flops_records.hpp.
  job_window = 24,
  settled = 25,
};

/// A rare fact, as JSON. notes.hpp has the kinds.
struct Note {
  static constexpr auto kType = RecordType::note;
  std::string kind;
  std::string json;
};

struct PhaseName {
  static constexpr auto kType = RecordType::phase_name;
  PhaseId id = 0;
  std::string name;
  bool in_step = false;  ///< Its time is part of a step's, and is in that step's `named` list.
};

/// Names that were logged together. Values records refer to it, so a point costs no name.
struct SeriesGroup {
  static constexpr auto kType = RecordType::series_group;
  std::uint32_t id = 0;
  std::vector<std::string> names;
};

/// One `log` call.
struct Values {
  static constexpr auto kType = RecordType::values;
  std::uint32_t group = 0;
  std::int64_t step = 0;
  std::int64_t time_us = 0;
  std::string_view doubles;  ///< Eight bytes for each name of the group.

  [[nodiscard]] std::int64_t time_ns() const {
    return static_cast<std::int64_t>(static_cast<std::uint64_t>(time_us) * 1000);
  }
  [[nodiscard]] std::size_t size() const { return doubles.size() / sizeof(double); }
  [[nodiscard]] double at(std::size_t index) const {
    return load_word<double>(&doubles[index * sizeof(double)]);
  }
};

/// The first five share their numbers with Phase.
enum class StepField : std::uint8_t {
  data_ns,
  forward_ns,
  backward_ns,
  optimizer_ns,
  other_ns,
  samples,
  slots,
  real_tokens,
  supervised_tokens,
  flops,
  device_data_ns,  ///< These five are in the order of Phase too.
  device_forward_ns,
  device_backward_ns,
  device_optimizer_ns,
  device_other_ns,
  device_idle_ns,
  count,
};
using StepFigures = Figures<StepField>;

constexpr StepField time_field(PhaseId phase) { return static_cast<StepField>(phase); }
std::int64_t duration_ns(const StepFigures& figures);

/// Host time in a named phase inside a step. It is part of the step's `other_ns` too, so that a
/// reader which knows only the five built-in phases still gets the step's whole time.
struct NamedTime {
  PhaseId phase = 0;
  std::int64_t ns = 0;

  bool operator==(const NamedTime&) const = default;
};

enum class StepOutcome : std::uint8_t { completed, skipped, unfinished };

/// Written the moment a step is complete, so that a kill cannot lose it.
struct Step {
  static constexpr auto kType = RecordType::step;
  std::int64_t number = 0;
  StepOutcome outcome = StepOutcome::completed;
  std::int64_t begin_ns = 0;
  StepFigures figures{};
  std::int64_t end_ns = 0;  ///< When it was complete. Its tail comes after.
  std::vector<NamedTime> named{};
};

/// Adds to the latest Step with this number: its tail, or a figure that arrived late.
struct Amendment {
  static constexpr auto kType = RecordType::amendment;
  std::int64_t number = 0;
  StepFigures figures{};
  std::vector<NamedTime> named{};
};

/// No more records will come for the steps up to this one: no Amendment, Memory or Collectives.
/// Version 1 logs may have none, and the end of a log settles every step in it.
struct Settled {
  static constexpr auto kType = RecordType::settled;
  std::int64_t step = 0;
};

/// Time in a phase outside steps.
struct Span {
  static constexpr auto kType = RecordType::span;
  PhaseId phase = 0;
  std::int64_t begin_ns = 0;
  std::int64_t duration_ns = 0;
};

/// A change of phase in a scanned step.
struct Mark {
  static constexpr auto kType = RecordType::mark;
  std::int64_t step = 0;
  PhaseId phase = 0;
  std::int64_t time_ns = 0;
};

enum class MemoryWindow : std::uint8_t {
  step,         ///< Up to the end of `step`.
  between,      ///< Outside steps, after `step`.
  part,         ///< The first part of a window too long to hold; the next record continues it.
  provisional,  ///< A window that is still open. Any later Memory record replaces it.
};

struct Memory {
  static constexpr auto kType = RecordType::memory;
  MemoryWindow window = MemoryWindow::step;
  std::int64_t step = 0;
  std::int64_t peak_step = 0;
  PhaseId peak_phase = 0;
  BytesByCategory at_peak{};
  BytesByCategory max{};
  BytesByCategory at_end{};
};

inline std::int64_t total(const BytesByCategory& bytes) {
  std::int64_t sum = 0;
  for (const std::int64_t part : bytes) sum = wrapping_add(sum, part);
  return sum;
}

struct LargeBlock {
  std::int64_t bytes = 0;
  Category category = Category::other;
  PhaseId birth_phase = 0;
};

/// The largest blocks at the peak of the Memory record just before it.
struct LargestBlocks {
  static constexpr auto kType = RecordType::largest_blocks;
  std::vector<LargeBlock> blocks;
};

/// Counters are totals since the process began.
enum class SampleField : std::uint8_t {
  cpu_ns,
  rss_bytes,
  peak_rss_bytes,
  read_bytes,
  written_bytes,
  memory_used_bytes,
  memory_limit_bytes,
  dropped_records,
  count,
};

/// A reading of the process and its machine. It is also the heartbeat.
struct Sample {
  static constexpr auto kType = RecordType::sample;
  std::int64_t time_ns = 0;
  Figures<SampleField> figures{};
};

/// Where the training thread is.
struct Position {
  static constexpr auto kType = RecordType::position;
  std::int64_t step = 0;
  PhaseId phase = id_of(Phase::startup);
  std::int64_t since_ns = 0;
  std::int64_t micro_batch = 0;  ///< From 1; 0 before the step's first forward pass.
  std::vector<std::int64_t> batch_shape{};
};

enum class Trait : std::uint8_t {
  vocabulary_size,
  planned_steps,
  recomputes,        ///< 1 if gradient checkpointing is on.
  is_lightning,      ///< 1 for a LightningModule.
  ranks_per_batch,   ///< How many ranks train on each batch together, as in tensor parallelism.
  is_sharded,        ///< 1 under FSDP.
  hides_categories,  ///< 1 under an engine that keeps parameters and gradients in buffers of its
                     ///< own.
  count,
};

/// What findings and `top` need to know about the job. A later figure replaces an earlier one.
struct Traits {
  static constexpr auto kType = RecordType::traits;
  Figures<Trait> figures{};
};

void encode(std::string& body, const Note& record);
void encode(std::string& body, const PhaseName& record);
void encode(std::string& body, const SeriesGroup& record);
void encode(std::string& body, const Step& record);
void encode(std::string& body, const Amendment& record);
void encode(std::string& body, const Settled& record);
void encode(std::string& body, const Span& record);
void encode(std::string& body, const Mark& record);
void encode(std::string& body, const Memory& record);
void encode(std::string& body, const LargestBlocks& record);
void encode(std::string& body, const Sample& record);
void encode(std::string& body, const Position& record);
void encode(std::string& body, const Traits& record);

void decode(Cursor& body, Note& record);
void decode(Cursor& body, PhaseName& record);
void decode(Cursor& body, SeriesGroup& record);
void decode(Cursor& body, Values& record);
void decode(Cursor& body, Step& record);
void decode(Cursor& body, Amendment& record);
void decode(Cursor& body, Settled& record);
void decode(Cursor& body, Span& record);
void decode(Cursor& body, Mark& record);
void decode(Cursor& body, Memory& record);
void decode(Cursor& body, LargestBlocks& record);
void decode(Cursor& body, Sample& record);
void decode(Cursor& body, Position& record);
void decode(Cursor& body, Traits& record);

/// Puts the type and length in front of the body that starts at `start`.
void frame(std::string& out, std::size_t start, RecordType type);

template <class Record>
void append_record(std::string& out, const Record& record) {
  const std::size_t start = out.size();
  encode(out, record);
  frame(out, start, Record::kType);
}

inline constexpr std::size_t kMaxValuesPrefixBytes = 5 * kMaxVarintBytes;

/// Writes all of a Values record but its doubles, which `log` copies to the ring directly.
inline char* put_values_prefix(char* out, const Values& record) {
  char fields[3 * kMaxVarintBytes];
  const char* end = put_int(put_int(put_varint(fields, record.group), record.step), record.time_us);
  const auto size = static_cast<std::size_t>(end - fields);
  *out++ = static_cast<char>(Values::kType);
  out = put_varint(out, size + record.doubles.size());
  std::memcpy(out, fields, sizeof fields);
  return out + size;
}

struct RawRecord {
  std::uint64_t type = 0;
  std::string_view body;

  template <class Record>
  [[nodiscard]] bool is() const {
    return type == static_cast<std::uint64_t>(Record::kType);
  }

  /// Decodes into a blank record. False if it is malformed.
  template <class Record>
  [[nodiscard]] bool into(Record& record) const {
    Cursor cursor(body);
    decode(cursor, record);
    return cursor.ok();
  }

  /// The decoded record; nothing if it is malformed.
  template <class Record>
  [[nodiscard]] std::optional<Record> as() const {
    std::optional<Record> record(std::in_place);
    if (!into(*record)) record.reset();
    return record;
  }
};

/// Takes one whole record off the front of `bytes`, or leaves `bytes` as it is.
inline std::optional<RawRecord> take_record(std::string_view& bytes) {
  Cursor cursor(bytes);
  RawRecord record;
  record.type = cursor.varint();
  record.body = cursor.text();
  if (!cursor.ok() || record.type == 0) return std::nullopt;
  bytes = cursor.rest();
  return record;
}

}  // namespace stepscope::store
