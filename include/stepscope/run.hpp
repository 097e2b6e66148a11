// Records a training run. examples/cpp_trainer is a whole program that uses it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "stepscope/types.hpp"

namespace stepscope {

namespace record {
class Recorder;
}

struct RunOptions {
  /// A JSON object to keep with the run. Secrets are removed before it is written.
  std::string config_json = "{}";
  /// Continue an earlier run in the directory: the next step is this one plus one.
  std::optional<std::int64_t> resume_from_step{};
  /// The steps for which every phase change is kept, not only the totals.
  std::vector<std::int64_t> scan_steps = {5};
  /// How long `close` waits for a stalled disk before it gives up on what is unwritten.
  double finish_timeout_s = 30;
  /// What `stepscope list` calls the run, and what other commands find it by.
  std::string name{};
};

/// One attempt of one process.
///
/// Only the constructor throws. After it, a fault warns once on stderr, lands in the summary's
/// `gaps`, and the call returns. `log`, `allocated`, `freed` and `categorize` may be called from
/// any thread; the rest belong to the training thread. In a forked child every call does nothing.
class Run {
 public:
  /// Ends a step or a phase when it goes out of scope. It must not outlive its Run.
  class [[nodiscard]] Scope {
   public:
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    friend class Run;
    Scope(record::Recorder& recorder, bool is_step);

    record::Recorder& recorder_;
    bool is_step_;
    int exceptions_;
  };

  /// Starts a run in `directory`, beside any that are there. Throws Error for a wrong option.
  explicit Run(const std::filesystem::path& directory, const RunOptions& options = {});
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;
  /// Closes the run: as failed if an exception is unwinding the stack, else as finished.
  ~Run();

  /// One optimizer update. A step that is left by an exception is not counted.
  Scope step();
  /// Gives time to a phase. Phases nest, and the innermost wins.
  Scope phase(Phase phase);
  /// A phase of your own lies between steps, unless `in_step`. A name's first use decides.
  Scope phase(std::string_view name, bool in_step = false);

  /// Adds a batch to the current step.
  void count_tokens(const TokenCounts& counts);

  /// Records values at `step`, by default the last completed one.
  void log(std::span<const Metric> metrics, std::optional<std::int64_t> step = {});
  void log(std::initializer_list<Metric> metrics, std::optional<std::int64_t> step = {}) {
    log(std::span(metrics.begin(), metrics.size()), step);
  }

  void set_parameter_counts(std::int64_t parameters, std::int64_t trainable_parameters);

  /// Reports a block of memory. Its category follows from the phase and from how long it lives.
  void allocated(const void* address, std::size_t bytes);
  void freed(const void* address);
  /// Names the category of a live block. Parameters and gradients are known only this way.
  void categorize(const void* address, Category category);

  /// Writes what is left. Later calls do nothing.
  void close(Status status = Status::finished);

  /// This run's own directory, inside the one it was given.
  [[nodiscard]] const std::filesystem::path& directory() const;

 private:
  std::unique_ptr<record::Recorder> recorder_;
  int exceptions_;
};

}  // namespace stepscope
