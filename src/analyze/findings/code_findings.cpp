// Findings about time in the user's code, and in the interpreter and the compiler that run it.
#include <fmt/format.h>

#include <algorithm>

#include "analyze/advice/remedies.hpp"
#include "analyze/findings/findings.hpp"
#include "analyze/findings/pace.hpp"

namespace stepscope::analyze {
namespace {

constexpr double kLeastCodeCostS = 0.5;

/// A function's lines in one phase, added up.
struct SlowFunction {
  const Hotspot* longest_line = nullptr;
  double step_s = 0;
};

SlowFunction function_of(const RankSummary& rank, const Hotspot& spot) {
  SlowFunction function{&spot};
  for (const Hotspot& line : rank.hotspots) {
    if (line.phase == spot.phase && line.site->function == spot.site->function &&
        line.site->file == spot.site->file) {
      function.step_s += line.usual.avoidable * rank.usual.phase_s(spot.phase);
    }
  }
  return function;
}

/// The most that the host's work can cost a step: on a device, what that idles for.
double most_lost_s(const Summary& summary, const RankSummary& rank) {
  const DeviceUse* use = summary.devices.of_rank(rank.rank);
  if (use == nullptr || use->pace.steps == 0) return rank.usual.step_s();
  const auto steps = static_cast<double>(use->pace.steps);
  const double sampled_s = (1 - summary.devices.busy.value_or(1)) * rank.usual.step_s();
  return std::max(use->pace.time.idle_s / steps, sampled_s) - use->pace.starved_s / steps;
}

SlowFunction slowest_function(const RankSummary& rank) {
  SlowFunction slowest;
  for (const Hotspot& spot : rank.hotspots) {
    const bool has_own_finding =
        spot.phase == "data" || spot.phase == "generation" || spot.phase == "reward";
    if (has_own_finding || spot.usual.avoidable <= 0) continue;
    const SlowFunction function = function_of(rank, spot);
    if (function.step_s > slowest.step_s) slowest = function;
  }
  return slowest;
}

}  // namespace

std::string code_phrase(const RankSummary& rank, std::string_view phase) {
  for (const Hotspot& spot : rank.hotspots) {
    if (spot.phase != phase || spot.usual.all < 0.4) continue;
    return fmt::format(" {} of it is in {}.", spot.usual.all > 0.5 ? "Most" : "Much",
                       spot.site->phrase());
  }
  return {};
}

// Of the ranks it takes the middle one: code that is slow on a few is a straggler's case.
std::optional<Finding> slow_code(const Summary& summary) {
  std::vector<std::pair<SlowFunction, const RankSummary*>> ranks;
  for (const RankSummary& rank : summary.ranks) {
    if (rank.usual.steps >= kFewestSteadySteps) ranks.emplace_back(slowest_function(rank), &rank);
  }
  if (ranks.empty()) return std::nullopt;
  std::ranges::sort(ranks, {}, [](const auto& each) { return each.first.step_s; });
  const auto& [function, rank] = ranks[(ranks.size() - 1) / 2];
  const double lost_s = std::min(function.step_s, most_lost_s(summary, *rank));
  const double cost_s = lost_s * static_cast<double>(summary.steps.count);
  if (lost_s < std::max(kLeastPerStepS, 0.2 * rank->usual.step_s()) || cost_s < kLeastCodeCostS) {
    return std::nullopt;
  }
  const Hotspot& spot = *function.longest_line;
  return costing_time(summary, "slow_code",
                      fmt::format("{} takes {} of a {} step, in {}.", spot.site->phrase(),
                                  format_seconds(function.step_s),
                                  format_seconds(rank->usual.step_s()), spot.phase),
                      cost_s,
                      {"Make that line faster, run it once in many steps, or move it to another "
                       "thread or process."},
                      spot.phase);
}

std::optional<Finding> gc_heavy(const Summary& summary) {
  // Ranks wait for whichever of them collects, but may also collect together.
  double seconds = 0;
  for (const RankSummary& rank : summary.ranks) {
    seconds = std::max(seconds, to_seconds(rank.steady.figures.or_zero(store::StepField::gc_ns)));
  }
  if (seconds < std::max(kLeastCodeCostS, 0.1 * training_s(summary))) return std::nullopt;
  return costing_time(
      summary, "gc_heavy",
      fmt::format("Python's garbage collector stopped training for {} in {}.",
                  format_seconds(seconds), counted(summary.steady.steps, "steady step")),
      seconds,
      {"Call gc.freeze() once the model and the data are loaded, so that collections pass over "
       "them, and take any gc.collect() out of the loop."});
}

std::optional<Finding> compile_heavy(const Summary& summary) {
  const double seconds = summary.throughput.time.of("compile");
  if (seconds < std::max(kLeastCodeCostS, 0.2 * training_s(summary))) return std::nullopt;
  const auto is_again = [](const store::CompileNote& each) { return !each.reason.empty(); };
  const auto again = std::ranges::count_if(summary.compiles, is_again);
  if (again == 0) {
    return costing_time(
        summary, "compile_heavy",
        fmt::format("The run spent {} compiling, and {} in its {}.", format_seconds(seconds),
                    format_seconds(summary.throughput.time.in_steps_s()),
                    counted(summary.steps.count, "step")),
        seconds,
        {"A longer run pays this only once. For short ones, keep TORCHINDUCTOR_CACHE_DIR from run "
         "to run, compile only the repeated layer, or do not compile."},
        "compile");
  }
  const auto last = std::find_if(summary.compiles.rbegin(), summary.compiles.rend(), is_again);
  return costing_time(
      summary, "compile_heavy",
      fmt::format("torch.compile compiled again in {}, last in step {}, because: {}.",
                  counted(again, "step"), format_count(last->step), last->reason),
      seconds,
      {"Keep what that guard checks the same from step to step: pad batches to a few lengths or "
       "compile with dynamic=True, and pass numbers that change as tensors."},
      "compile");
}

std::optional<Finding> slow_resume(const Summary& summary) {
  const double seconds = summary.throughput.time.of("resume");
  if (seconds < std::max(2 * kLeastCodeCostS, 0.1 * training_s(summary))) return std::nullopt;
  return costing_time(
      summary, "slow_resume",
      fmt::format("After resuming, reading past the data that was already used took {}.",
                  format_seconds(seconds)),
      seconds,
      {"Save the loader's position with the checkpoint, as torchdata's StatefulDataLoader does.",
       {},
       no_data_skip(summary, seconds)},
      "resume");
}

}  // namespace stepscope::analyze
