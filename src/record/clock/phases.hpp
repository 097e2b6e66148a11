// The ids that a recorder gives to named phases. Those inside a step have a range of their own, so
// that any thread can tell them by the id alone. Readers go by the PhaseName record instead.
#pragma once

#include "base/limits.hpp"
#include "store/vocabulary.hpp"

namespace stepscope::record {

inline constexpr store::PhaseId kFirstNamedStepPhase = store::kFirstNamedPhase + kMaxNamedPhases;

constexpr bool is_named_step_phase(store::PhaseId phase) { return phase >= kFirstNamedStepPhase; }

/// A named phase inside a step is a part of `other`. Any other phase is itself.
constexpr store::PhaseId built_in_phase(store::PhaseId phase) {
  return is_named_step_phase(phase) ? store::id_of(Phase::other) : phase;
}

/// Whether a phase's time is a step's.
constexpr bool belongs_to_step(store::PhaseId phase) {
  return store::is_inside_step(built_in_phase(phase));
}

}  // namespace stepscope::record
