// The records of a job with several ranks: collectives, and what rank 0 saw of the others.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "store/records.hpp"

namespace stepscope::store {

inline constexpr std::size_t kMaxCollectiveKinds = 1024;
inline constexpr std::size_t kMaxCallsPerRecord = 1024;

/// Names a kind once, so that a step's record carries only its id.
struct CollectiveKind {
  static constexpr auto kType = RecordType::collective_kind;
  std::uint32_t id = 0;
  std::string op{};        ///< Such as "all_gather".
  std::string function{};  ///< Its form, such as "all_gather_into_tensor".
  std::string dtype{};     ///< Empty for a barrier.
};

struct CollectiveCalls {
  std::uint32_t kind = 0;
  std::int64_t count = 0;
  std::int64_t bytes = 0;           ///< Of all of them.
  std::int64_t input_elements = 0;  ///< Of each. 0 if calls of several sizes were added up.
};

/// The first five share their numbers with Phase.
enum class CommunicationField : std::uint8_t {
  exposed_data_ns,
  exposed_forward_ns,
  exposed_backward_ns,
  exposed_optimizer_ns,
  exposed_other_ns,
  in_flight_ns,  ///< With at least one collective under way.
  count,
};
using CommunicationTimes = Figures<CommunicationField>;

constexpr CommunicationField exposed_field(PhaseId phase) {
  return static_cast<CommunicationField>(phase);
}
/// Nothing if it is known for no phase.
inline std::optional<std::int64_t> exposed_ns(const CommunicationTimes& times) {
  if (times.known_mask() % (1U << kStepPhaseCount) == 0) return std::nullopt;
  std::int64_t sum = 0;
  for (PhaseId phase = 0; phase < kStepPhaseCount; ++phase) {
    sum = wrapping_add(sum, times.or_zero(exposed_field(phase)));
  }
  return sum;
}

/// Adds to a step. There may be several for one, before its Step record or after.
struct Collectives {
  static constexpr auto kType = RecordType::collectives;
  std::int64_t step = 0;
  CommunicationTimes times{};
  std::vector<CollectiveCalls> calls{};
};

/// Sums over the ranks that rank 0 could see, of the steps since the window before.
struct JobWindow {
  static constexpr auto kType = RecordType::job_window;
  std::int64_t last_step = 0;
  std::int64_t time_ns = 0;
  std::int64_t ranks = 0;
  std::int64_t ranks_per_batch = 1;
  std::int64_t peak_bytes = 0;  ///< The highest so far on any of them; 0 if none is known.
  StepFigures figures{};
};

void encode(std::string& body, const CollectiveKind& record);
void encode(std::string& body, const Collectives& record);
void encode(std::string& body, const JobWindow& record);

void decode(Cursor& body, CollectiveKind& record);
void decode(Cursor& body, Collectives& record);
void decode(Cursor& body, JobWindow& record);

struct StepCommunication {
  std::int64_t step = 0;
  std::int64_t bytes = 0;
  CommunicationTimes times{};

  void add(const Collectives& record);
};

/// One process's collectives.
struct CollectiveLog {
  std::map<std::uint32_t, CollectiveKind> kinds;
  std::map<std::uint32_t, CollectiveCalls> totals;             ///< By kind.
  std::vector<StepCommunication> steps;                        ///< By step.
  std::map<std::int64_t, std::vector<CollectiveCalls>> sized;  ///< Of steps that kept their sizes.

  void add(const Collectives& record);
  /// Null if that step had no collective.
  [[nodiscard]] const StepCommunication* of_step(std::int64_t step) const;
};

}  // namespace stepscope::store
