#pragma once

#include "store/blocks.hpp"
#include "support.hpp"

namespace stepscope::test {

/// Logs written by hand, as another host's would arrive.
class WrittenJob : public InDirectory {
 protected:
  store::LogFile begin(int rank, std::int64_t wall_ns = 0) {
    const store::LogFile log{1, rank, store::log_path(directory / "job", 1, rank)};
    write_file(log.path, store::preamble());
    add(rank, store::to_note(store::ProcessNote{.rank = rank,
                                                .world_size = world_size,
                                                .host = "n" + std::to_string(rank),
                                                .wall_ns = wall_ns}));
    return log;
  }

  template <class... Records>
  void add(int rank, const Records&... each) {
    std::string records;
    (store::append_record(records, each), ...);
    add_block(rank, records);
  }

  void add_block(int rank, std::string_view records) {
    std::string block;
    store::append_block(block, store::kOutsideStream, records);
    std::ofstream(store::log_path(directory / "job", 1, rank), std::ios::app) << block;
  }

  /// It begins at the second of its number, and is all forward.
  static store::Step step_of(std::int64_t number, std::int64_t tokens, std::int64_t ns = kSecond) {
    store::Step step{
        .number = number, .begin_ns = (number - 1) * kSecond, .end_ns = number * kSecond};
    step.figures.add(store::StepField::forward_ns, ns);
    step.figures.add(store::StepField::real_tokens, tokens);
    return step;
  }

  /// A step whose peak is 1 GiB of parameters and `gib` more of activations.
  static store::Memory memory_of(std::int64_t step, std::int64_t gib) {
    const store::BytesByCategory bytes{kGiB, 0, 0, gib * kGiB, 0, 0};
    return {
        store::MemoryWindow::step, step, step, store::id_of(Phase::forward), bytes, bytes, bytes};
  }

  /// Each takes a second, with 100 tokens on rank 0, 200 on rank 1, and so on.
  void add_steps(int rank, std::int64_t first, std::int64_t last, bool settles = true) {
    for (std::int64_t number = first; number <= last; ++number) {
      add(rank, step_of(number, std::int64_t{100} * (rank + 1)));
      if (settles) add(rank, store::Settled{number - 1});
    }
  }

  static constexpr std::int64_t kSecond = 1'000'000'000;
  int world_size = 3;
};

}  // namespace stepscope::test
