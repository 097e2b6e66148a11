// The ledger that reuses results, against the one that does not, and what both infer of gradients.
#include "record/sources/memory/repeating_ledger.hpp"

#include <map>
#include <random>

#include "support.hpp"

namespace stepscope::test {
namespace {

using memory::Event;
using memory::EventKind;

constexpr Event kEndOfStep{EventKind::boundary, 0,
                           static_cast<std::uint64_t>(store::MemoryWindow::step)};

Event phase_event(Phase phase, Category category, std::uint64_t step = 1) {
  return {EventKind::phase, step, memory::with_category(store::id_of(phase), category)};
}

/// A random step, which it takes again and again at other addresses. Its subjects are variables.
class RandomJob {
 public:
  RandomJob(unsigned seed, bool on_device) : random_(seed), on_device_(on_device) {
    for (int i = 0; i < 80; ++i) program_.push_back(any_statement());
  }

  /// With `is_odd`, one statement is another.
  std::vector<Event> step(std::uint64_t number, bool is_odd) {
    std::vector<Event> program = program_;
    if (is_odd) program[random_() % program.size()] = any_statement();
    std::vector<Event> events;
    for (const Event& statement : program) run(statement, number, events);
    events.push_back({kEndOfStep.kind, number, kEndOfStep.value});
    return events;
  }

 private:
  struct Block {
    std::uint64_t address;
    std::uint64_t bytes;
  };

  Event any_statement() {
    const std::uint64_t variable = random_() % 12;
    const std::uint64_t category = random_() % 6;
    const std::uint64_t roll = random_() % 100;
    if (roll < 35) return {EventKind::allocate, variable, 512 * (1 + random_() % 3)};
    if (roll < 40) return {EventKind::allocate_with_grad, variable, 512};
    if (roll < 68) return {EventKind::free, variable};
    if (roll < 76) return {EventKind::categorize, variable, category};
    if (roll < 80) return {EventKind::claim_batch, variable};
    if (roll < 82)
      return {EventKind::existing, variable, memory::with_category(500, Category::gradients)};
    if (roll < 85) return {EventKind::gradients_named};
    if (roll < 88) return {EventKind::gradients_unnamed};
    return {EventKind::phase, 0, random_() % 5 * 8 + category};
  }

  void run(Event event, std::uint64_t number, std::vector<Event>& events) {
    const bool makes = event.kind <= EventKind::allocate_with_grad;
    const auto found = variables_.find(event.subject);
    const bool is_set = found != variables_.end();
    if (is_set && (makes || event.kind == EventKind::free)) {
      events.push_back(
          {EventKind::free, found->second.address, on_device_ ? found->second.bytes : 0});
      variables_.erase(found);
    }
    if (makes) {
      const std::uint64_t address = free_address();
      variables_[std::exchange(event.subject, address)] = {address, event.value};
    } else if (event.kind == EventKind::phase) {
      event.subject = number;
    } else if (event.kind == EventKind::free || (event.kind == EventKind::existing && !is_set)) {
      return;
    } else if (event.kind <= EventKind::existing) {
      event.subject = is_set ? found->second.address : 1;
    }
    events.push_back(event);
  }

  std::uint64_t free_address() {
    for (;;) {
      const std::uint64_t address = 64 * (1 + random_() % 16);  // Few, so that they are reused.
      const auto is_there = [address](const auto& each) { return each.second.address == address; };
      if (std::ranges::none_of(variables_, is_there)) return address;
    }
  }

  std::mt19937_64 random_;
  bool on_device_;
  std::vector<Event> program_;
  std::map<std::uint64_t, Block> variables_;
};

TEST(RepeatingLedger, ReportsWhatThePlainOneDoes) {
  std::int64_t repeats = 0;
  constexpr unsigned kJobs = 60;
  constexpr std::uint64_t kSteps = 60;
  for (unsigned seed = 0; seed < kJobs; ++seed) {
    std::array<std::string, 2> logs;
    const auto into = [](std::string& log) {
      return [&log](const memory::WindowReport& report) {
        store::append_record(log, report.memory);
        // Blocks of one size come in any order.
        for (const store::LargeBlock& block : report.largest.blocks)
          log += std::to_string(block.bytes);
      };
    };
    memory::Ledger plain(into(logs[0]));
    memory::RepeatingLedger repeating(into(logs[1]));
    const auto apply = [&](const Event& event) {
      plain.apply(event);
      repeating.apply(event);
    };
    if (seed % 2 == 1) {
      apply({EventKind::leave_host});
      apply({EventKind::restart});
    }
    RandomJob job(seed, seed % 2 == 1);
    for (std::uint64_t step = 1; step <= kSteps; ++step) {
      const std::vector<Event> events = job.step(step, step % 7 == 0 && step > 10);
      for (std::size_t i = 0; i < events.size(); ++i) {
        apply(events[i]);
        if (step != 40 || i != 30) continue;
        plain.report_provisional();
        repeating.report_provisional();
      }
      ASSERT_EQ(logs[0], logs[1]) << "job " << seed << ", step " << step;
    }
    repeats += repeating.repeats();
  }
  EXPECT_GT(repeats, kJobs * kSteps / 2);
}

class Gradients : public testing::Test {
 protected:
  /// Backward leaves a block of each size, and frees one of the first. Returns the gradients'
  /// bytes.
  std::int64_t step(const std::vector<std::uint64_t>& sizes, std::optional<std::size_t> named) {
    ledger.apply(phase_event(Phase::backward, Category::temporaries));
    ledger.apply({EventKind::allocate, 999, sizes[0]});
    for (std::size_t i = 0; i < sizes.size(); ++i)
      ledger.apply({EventKind::allocate, i + 1, sizes[i]});
    ledger.apply({EventKind::free, 999});
    ledger.apply(phase_event(Phase::other, Category::temporaries));
    for (std::size_t i = 0; i < named.value_or(0); ++i) {
      ledger.apply({EventKind::categorize, i + 1, store::index_of(Category::gradients)});
    }
    ledger.apply({named ? EventKind::gradients_named : EventKind::gradients_unnamed});
    for (std::size_t i = 0; i < sizes.size(); ++i) ledger.apply({EventKind::free, i + 1});
    ledger.apply(kEndOfStep);
    return reported.max[store::index_of(Category::gradients)];
  }

  store::Memory reported;
  memory::Ledger ledger{[this](const memory::WindowReport& report) { reported = report.memory; }};
};

TEST_F(Gradients, AreInferredOnceTheyHaveBeenAllThatBackwardLeaves) {
  for (int i = 0; i < 5; ++i) {
    EXPECT_FALSE(ledger.knows_gradients());
    step({100, 20}, 2);
  }
  EXPECT_TRUE(ledger.knows_gradients());
  EXPECT_EQ(step({100, 20}, std::nullopt), 120);
  EXPECT_EQ(step({20}, std::nullopt), 20);
  EXPECT_TRUE(ledger.knows_gradients());
  EXPECT_EQ(step({100, 20, 7}, std::nullopt), 120);
  EXPECT_FALSE(ledger.knows_gradients());
}

TEST_F(Gradients, AreNotWhileBackwardLeavesAnythingElse) {
  for (int i = 0; i < 10; ++i) EXPECT_EQ(step({100, 100}, 1), 100);
  EXPECT_FALSE(ledger.knows_gradients());
}

TEST_F(Gradients, NorWhileOneIsMadeElsewhere) {
  for (int i = 0; i < 10; ++i) {
    ledger.apply(phase_event(Phase::other, Category::temporaries));
    ledger.apply({EventKind::allocate, 500, 8});
    ledger.apply({EventKind::categorize, 500, store::index_of(Category::gradients)});
    step({100}, 1);
  }
  EXPECT_FALSE(ledger.knows_gradients());
}

}  // namespace
}  // namespace stepscope::test
