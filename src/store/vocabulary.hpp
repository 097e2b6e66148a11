// The names under which phases, categories and statuses are stored and shown.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "stepscope/types.hpp"

namespace stepscope::store {

/// A built-in Phase, or from kFirstNamedPhase on, a phase that the user named.
using PhaseId = std::uint32_t;

inline constexpr std::array<std::string_view, 9> kPhaseNames = {
    "data",    "forward",    "backward",   "optimizer", "other",
    "startup", "evaluation", "checkpoint", "shutdown"};
inline constexpr PhaseId kStepPhaseCount = 5;
inline constexpr PhaseId kFirstNamedPhase = 32;

constexpr PhaseId id_of(Phase phase) { return static_cast<PhaseId>(phase); }
constexpr bool is_inside_step(PhaseId phase) { return phase < kStepPhaseCount; }

inline constexpr std::array<std::string_view, 6> kCategoryNames = {
    "parameters", "gradients", "optimizer", "activations", "temporaries", "other"};
using BytesByCategory = std::array<std::int64_t, kCategoryNames.size()>;

constexpr std::size_t index_of(Category category) { return static_cast<std::size_t>(category); }
constexpr std::string_view name_of(Category category) { return kCategoryNames[index_of(category)]; }

inline constexpr std::array<std::string_view, 5> kStatusNames = {"finished", "running",
                                                                 "terminated", "killed", "failed"};

constexpr std::string_view name_of(Status status) {
  return kStatusNames[static_cast<std::size_t>(status)];
}

}  // namespace stepscope::store
