#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "analyze/findings/findings.hpp"

namespace stepscope::analyze {
namespace {

// Time that two kinds could claim goes to the earlier, so the narrower causes come first.
constexpr std::array kKinds = {out_of_memory,
                               hang,
                               loss_not_finite,
                               no_supervised_tokens,
                               impossible_mfu,
                               gc_heavy,
                               stalls,
                               compile_heavy,
                               slow_resume,
                               checkpoint_heavy,
                               evaluation_heavy,
                               generation_heavy,
                               reward_heavy,
                               data_parallel,
                               slowdown,
                               straggler,
                               data_bound,
                               slow_code,
                               communication_bound,
                               sync_heavy,
                               needless_recompute,
                               host_bound,
                               throttling,
                               slow_precision,
                               slow_attention,
                               padding,
                               unfused,
                               lost_work,
                               memory_growth,
                               inactive_checkpointing,
                               logits_dominate,
                               activations_dominate,
                               fragmentation};

/// The run's time that no finding has claimed yet: in all, and by phase.
class TimeBudget {
 public:
  explicit TimeBudget(const Summary& summary) : whole_s_(training_s(summary)), left_s_(whole_s_) {
    for (const RankSummary& rank : summary.ranks) {
      for (const PhaseTime& phase : rank.throughput.time.phases) {
        by_phase_[phase.name] = std::max(by_phase_[phase.name], phase.seconds);
      }
    }
  }

  /// Lowers the finding's cost to what is left. False if others have explained most of it.
  bool charge(Finding& finding) {
    const double claimed_s = finding.cost_s.value_or(0);
    double cost_s = std::min(claimed_s, left_s_);
    const auto phase = by_phase_.find(finding.phase);
    if (phase != by_phase_.end()) cost_s = std::min(cost_s, phase->second);
    const bool is_first = left_s_ == whole_s_;
    if (cost_s < claimed_s / 3 && !is_first) return false;
    left_s_ -= cost_s;
    if (phase != by_phase_.end()) phase->second -= cost_s;
    finding.cost_s = cost_s;
    finding.weight = whole_s_ > 0 ? cost_s / whole_s_ : 0;
    finding.message += fmt::format(" That cost {}, {} of the training time.",
                                   format_seconds(cost_s), format_percent(cost_s, whole_s_));
    return true;
  }

 private:
  double whole_s_;
  double left_s_;
  std::map<std::string, double> by_phase_;  ///< Of the rank with the most.
};

}  // namespace

std::vector<Finding> find_all(const Summary& summary) {
  std::vector<Finding> findings;
  TimeBudget budget(summary);
  for (const auto find : kKinds) {
    std::optional<Finding> finding = find(summary);
    if (finding && (!finding->states_cost || budget.charge(*finding))) {
      findings.push_back(std::move(*finding));
    }
  }
  std::ranges::stable_sort(findings, std::greater(), &Finding::weight);
  return findings;
}

Finding costing_time(const Summary& summary, std::string kind, const std::string& evidence,
                     double cost_s, const Advice& advice, std::string_view phase) {
  return advised(summary, advice,
                 {.kind = std::move(kind),
                  .message = evidence,
                  .cost_s = cost_s,
                  .phase = std::string(phase),
                  .states_cost = true,
                  .weight = cost_s / std::max({training_s(summary), cost_s, 1e-9})});
}

}  // namespace stepscope::analyze
