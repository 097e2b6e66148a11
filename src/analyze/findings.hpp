// What is wrong with a run. docs/findings.md gives each kind's rule.
//
// A kind is one function of the Summary. To add one, declare it here and list it in findings.cpp.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "analyze/summary.hpp"

namespace stepscope::analyze {

/// Costliest first.
std::vector<Finding> find_all(const Summary& summary);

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
// failure_findings.cpp
std::optional<Finding> out_of_memory(const Summary& summary);
std::optional<Finding> hang(const Summary& summary);
std::optional<Finding> loss_not_finite(const Summary& summary);

/// One piece of advice, in each framework's terms.
struct Advice {
  std::string_view trainer;
  std::string_view own_loop{};   ///< Empty if the first serves all.
  std::string_view torchtune{};  ///< These two are empty if `own_loop` serves.
  std::string_view lightning{};
};
std::string advice_for(const Summary& summary, const Advice& advice);

inline constexpr Advice kAgainstFragmentation{
    "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True before the job starts. Batches of fewer "
    "different shapes also help, as with the collator's pad_to_multiple_of.",
    "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True before the job starts. Batches of fewer "
    "different shapes also help."};

/// Wall time without `startup` and `shutdown`.
double training_s(const Summary& summary);

/// A finding that costs `cost_s` of the run's time. The message gets that cost as its last
/// sentence.
Finding costing_time(const Summary& summary, std::string kind, const std::string& evidence,
                     double cost_s, const Advice& advice);

}  // namespace stepscope::analyze
