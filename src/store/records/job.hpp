// The records of a job with several ranks: collectives, and what rank 0 saw of the others.
#pragma once

#include "store/records/step.hpp"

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

  static void layout(auto& io, auto& self) {
    io.number(self.id, std::uint32_t{kMaxCollectiveKinds - 1});
    io.label(self.op);
    io.label(self.function);
    io.label(self.dtype);
  }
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

/// Adds to a step. There may be several for one, before its Step record or after.
struct Collectives {
  static constexpr auto kType = RecordType::collectives;
  std::int64_t step = 0;
  CommunicationTimes times{};
  std::vector<CollectiveCalls> calls{};

  static void layout(auto& io, auto& self) {
    io.integer(self.step);
    io.figures(self.times);
    io.list(self.calls, kMaxCallsPerRecord, [&io](auto& each) {
      io.number(each.kind, std::uint32_t{kMaxCollectiveKinds - 1});
      io.integer(each.count);
      io.integer(each.bytes);
      io.integer(each.input_elements);
    });
  }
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

  static void layout(auto& io, auto& self) {
    io.integer(self.last_step);
    io.integer(self.time_ns);
    io.integer(self.ranks);
    io.integer(self.ranks_per_batch);
    io.integer(self.peak_bytes);
    io.figures(self.figures);
    io.require(self.ranks >= 1 && self.ranks <= kMaxWorldSize);
    io.require(self.ranks_per_batch >= 1 && self.ranks_per_batch <= kMaxWorldSize);
  }
};

}  // namespace stepscope::store
