// Findings about the parts of a step that online training adds: sampling, and scoring the samples.
#include <fmt/format.h>

#include <algorithm>

#include "analyze/findings/findings.hpp"

namespace stepscope::analyze {
namespace {

/// A phase's time in a steady step, if that is `share` of it or more.
std::optional<double> heavy_in_step(const Summary& summary, std::string_view phase, double share) {
  if (summary.steady.steps < kFewestSteadySteps) return std::nullopt;
  const double seconds = summary.steady.phase_s(phase);
  const bool is_heavy =
      seconds >= share * summary.steady.step_s() && summary.throughput.time.of(phase) >= 0.2;
  return is_heavy ? std::optional(seconds) : std::nullopt;
}

}  // namespace

std::optional<Finding> generation_heavy(const Summary& summary) {
  const std::optional<double> seconds = heavy_in_step(summary, "generation", 0.5);
  if (!seconds) return std::nullopt;
  std::string evidence = fmt::format("Generation takes {} of a {} step", format_seconds(*seconds),
                                     format_seconds(summary.steady.step_s()));
  const std::optional<double> rate = summary.throughput.generated_per_second();
  evidence += rate ? fmt::format(", at {} tokens/s.", format_rate(*rate)) : ".";
  if (const double tail = generation_tail_of(summary).value_or(0); tail >= 0.1) {
    evidence += fmt::format(" For {} of that, a completion has ended and waits for the longest.",
                            format_percent(tail, 1));
  }
  const std::map<std::string, std::string> settings = settings_of(summary);
  const auto vllm = settings.find("training_args.use_vllm");
  const bool has_vllm = vllm != settings.end() && vllm->second == "true";
  return costing_time(
      summary, "generation_heavy", evidence, summary.throughput.time.of("generation"),
      {"Sample more rows in each call, with the key-value cache on, or with an engine such as "
       "vLLM. "
       "A lower max_new_tokens shortens the wait for the longest.",
       {{"trl", has_vllm
                    ? "Raise steps_per_generation, so that vLLM gets larger batches, or give it "
                      "more memory or devices. A lower max_completion_length shortens the wait for "
                      "the longest."
                    : "Set use_vllm=True, or raise steps_per_generation to sample more rows at "
                      "once. A lower max_completion_length shortens the wait for the longest."}}},
      "generation");
}

std::optional<Finding> reward_heavy(const Summary& summary) {
  const std::optional<double> seconds = heavy_in_step(summary, "reward", 0.2);
  if (!seconds) return std::nullopt;
  std::string evidence = fmt::format("Rewards take {} of a {} step.", format_seconds(*seconds),
                                     format_seconds(summary.steady.step_s()));
  if (summary.rewards_s.empty()) {
    evidence += code_phrase(summary.ranks.front(), "reward");
  } else {
    const auto& [name, total_s] = *std::ranges::max_element(
        summary.rewards_s, {}, [](const auto& each) { return each.second; });
    evidence +=
        fmt::format(" The slowest function is {}, with {} in all.", name, format_seconds(total_s));
  }
  return costing_time(
      summary, "reward_heavy", evidence, summary.throughput.time.of("reward"),
      {"Score the completions side by side: in a pool of processes, or with calls to "
       "a service that overlap."},
      "reward");
}

}  // namespace stepscope::analyze
