// What is wrong with a run. docs/findings.md gives each kind's rule.
//
// A kind is one function of the Summary. To add one, declare it here and list it in findings.cpp.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "analyze/advice/advice.hpp"
#include "analyze/summary/summary.hpp"

namespace stepscope::analyze {

/// Costliest first.
std::vector<Finding> find_all(const Summary& summary);

/// The training time that is not the model's, under the name of its largest phase. Nothing unless
/// it is too much to call a run healthy.
std::optional<PhaseTime> unexplained_time(const Summary& summary);

/// Fewer steady steps than this say nothing about where time goes.
inline constexpr std::int64_t kFewestSteadySteps = 4;

/// A weight above any share of time or memory, for what ended the run or spoiled its result.
inline constexpr double kFatal = 2;

// time_findings.cpp
std::optional<Finding> data_bound(const Summary& summary);
std::optional<Finding> padding(const Summary& summary);
std::optional<Finding> checkpoint_heavy(const Summary& summary);
std::optional<Finding> evaluation_heavy(const Summary& summary);
std::optional<Finding> lost_work(const Summary& summary);
// rank_findings.cpp
std::optional<Finding> straggler(const Summary& summary);
std::optional<Finding> communication_bound(const Summary& summary);
// slowdown.cpp
std::optional<Finding> slowdown(const Summary& summary);
// memory_findings.cpp
std::optional<Finding> memory_growth(const Summary& summary);
std::optional<Finding> logits_dominate(const Summary& summary);
std::optional<Finding> activations_dominate(const Summary& summary);
// device_findings.cpp
std::optional<Finding> fragmentation(const Summary& summary);
std::optional<Finding> throttling(const Summary& summary);
// code_findings.cpp
std::optional<Finding> slow_code(const Summary& summary);
std::optional<Finding> gc_heavy(const Summary& summary);
std::optional<Finding> compile_heavy(const Summary& summary);
std::optional<Finding> slow_resume(const Summary& summary);
// online_findings.cpp
std::optional<Finding> generation_heavy(const Summary& summary);
std::optional<Finding> reward_heavy(const Summary& summary);
// stalls.cpp
std::optional<Finding> stalls(const Summary& summary);
// setup_findings.cpp
std::optional<Finding> no_supervised_tokens(const Summary& summary);
std::optional<Finding> data_parallel(const Summary& summary);
std::optional<Finding> impossible_mfu(const Summary& summary);
std::optional<Finding> inactive_checkpointing(const Summary& summary);
// host_findings.cpp
std::optional<Finding> host_bound(const Summary& summary);
std::optional<Finding> sync_heavy(const Summary& summary);
// kernel_findings.cpp
std::optional<Finding> slow_precision(const Summary& summary);
std::optional<Finding> slow_attention(const Summary& summary);
std::optional<Finding> needless_recompute(const Summary& summary);
std::optional<Finding> unfused(const Summary& summary);
// failure_findings.cpp
std::optional<Finding> out_of_memory(const Summary& summary);
std::optional<Finding> hang(const Summary& summary);
std::optional<Finding> loss_not_finite(const Summary& summary);

/// The share of its device that the fullest rank used at its peak, with what others hold there.
/// Nothing on the CPU, or if it is not known.
std::optional<double> device_fullness(const Summary& summary);

/// Below this fullness, memory is not worth saving.
inline constexpr double kPlentyOfRoom = 0.6;

Advice against_fragmentation();

/// The rank to name in a finding: none, if it is the only one.
inline std::optional<int> rank_to_name(const Summary& summary, int rank) {
  return summary.world_size > 1 ? std::optional(rank) : std::nullopt;
}

/// " Most of it is in collate (train.py:31)." for a rank's usual steps; empty if no line stands
/// out.
std::string code_phrase(const RankSummary& rank, std::string_view phase);

/// A finding that costs `cost_s` of the run's time, all of it in `phase` if that is given.
/// `find_all` settles that cost, and makes it the message's last sentence.
Finding costing_time(const Summary& summary, std::string kind, const std::string& evidence,
                     double cost_s, const Advice& advice, std::string_view phase = {});

}  // namespace stepscope::analyze
