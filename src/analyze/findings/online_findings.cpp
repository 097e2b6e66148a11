// Findings about the parts of a step that online training adds: sampling, and scoring the samples.
#include <fmt/format.h>

#include <algorithm>

#include "analyze/advice/trainer.hpp"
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
  const Trainer trainer(summary);
  std::string text =
      "Sample more rows in each call, with the key-value cache on, or with an engine such as vLLM.";
  if (trainer.has("use_vllm")) {
    text = trainer.is_on("use_vllm") ? "Give vLLM more memory or devices."
                                     : "Install vLLM, and set use_vllm=True.";
  }
  if (trainer.has("steps_per_generation")) {
    text +=
        " More steps_per_generation sample more rows at once, but from older weights, which "
        "changes what the model learns.";
  }
  text += fmt::format(
      " A lower {} shortens the wait for the longest, and cuts it off.",
      trainer.has("max_completion_length") ? "max_completion_length" : "max_new_tokens");
  return costing_time(summary, "generation_heavy", evidence,
                      summary.throughput.time.of("generation"), {text}, "generation");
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
