// The ledger against a model that keeps a copy of what is alive after every change.
#include <deque>
#include <map>
#include <random>

#include "record/sources/memory/ledger.hpp"
#include "support.hpp"

namespace stepscope::test {
namespace {

class NaiveLedger {
 public:
  void apply(const memory::Event& event) {
    using enum memory::EventKind;
    const auto category = static_cast<Category>(event.value % 8);
    const auto found = live_.find(event.subject);
    Block* const block = found != live_.end() ? found->second : nullptr;
    if (event.kind == allocate || event.kind == allocate_with_grad) {
      const bool recomputed = event.kind == allocate_with_grad && phase_ == Phase::backward;
      add(event.subject, event.value,
          forced_.value_or(recomputed ? Category::activations : category_))
          .may_be_state = !forced_ && phase_ == Phase::optimizer;
    } else if (event.kind == free) {
      live_.erase(event.subject);
      remember();
    } else if (event.kind == categorize && block != nullptr) {
      block->name(category);
    } else if (event.kind == claim_batch && block != nullptr) {
      if (block->category == Category::temporaries) block->name(Category::other);
    } else if (event.kind == existing) {
      seed_block(event.subject, block, event.value / 8, category);
    } else if (event.kind == walk_complete) {
      std::erase_if(live_, [](const auto& entry) {
        return entry.second->is_only_seeded && !std::exchange(entry.second->seeded_again, false);
      });
      remember();
    } else if (event.kind == phase) {
      phase_ = static_cast<Phase>(event.value / 8);
      category_ = category;
    } else if (event.kind == force) {
      forced_ = event.subject != 0 ? std::optional(category) : std::nullopt;
    } else if (event.kind == restart) {
      live_.clear();
      forced_.reset();
      moments_ = {{live_, phase_}};
    }
  }

  store::Memory close(store::MemoryWindow window) {
    for (const auto& [address, block] : live_) {
      if (window == store::MemoryWindow::step && block->may_be_state) {
        block->name(Category::optimizer);
      }
    }
    store::Memory memory;
    for (const Moment& moment : moments_) {
      memory.at_end = {};
      for (const auto& [address, block] : moment.live) {
        memory.at_end[store::index_of(block->category)] += static_cast<std::int64_t>(block->bytes);
      }
      std::ranges::transform(memory.max, memory.at_end, memory.max.begin(), std::ranges::max);
      if (store::total(memory.at_end) <= store::total(memory.at_peak)) continue;
      memory.at_peak = memory.at_end;
      memory.peak_phase = store::id_of(moment.phase);
    }
    moments_ = {{live_, phase_}};
    return memory;
  }

 private:
  struct Block {
    std::uint64_t bytes;
    Category category;
    bool may_be_state = false;
    bool is_only_seeded = false;
    bool seeded_again = false;

    void name(Category given) {
      category = given;
      may_be_state = false;
    }
  };

  struct Moment {
    std::map<std::uint64_t, Block*> live;
    Phase phase;
  };

  void remember() { moments_.push_back({live_, phase_}); }

  Block& add(std::uint64_t address, std::uint64_t bytes, Category category) {
    live_[address] = &blocks_.emplace_back(Block{bytes, category});
    remember();
    return blocks_.back();
  }

  void seed_block(std::uint64_t address, Block* block, std::uint64_t bytes, Category category) {
    if (block == nullptr || block->bytes < bytes) {
      block = &add(address, bytes, category);
      block->is_only_seeded = true;
    }
    block->name(category);
    block->seeded_again = true;
  }

  std::deque<Block> blocks_;
  std::map<std::uint64_t, Block*> live_;
  std::vector<Moment> moments_;
  Phase phase_ = Phase::startup;
  Category category_ = Category::other;
  std::optional<Category> forced_;
};

memory::Event random_event(std::mt19937_64& random) {
  using enum memory::EventKind;
  const std::uint64_t address = 64 * (1 + random() % 24);  // Few, so that they are reused.
  const std::uint64_t bytes = 1 + (random() >> (24 + random() % 8));
  const std::uint64_t category = random() % 6;
  const std::uint64_t roll = random() % 400;
  if (roll < 100) return {allocate, address, bytes};
  if (roll < 140) return {allocate_with_grad, address, bytes};
  if (roll < 260) return {free, address};
  if (roll < 290) return {categorize, address, category};
  if (roll < 305) return {claim_batch, address};
  if (roll < 345) return {existing, address, bytes * 8 + category};
  if (roll < 355) return {walk_complete};
  if (roll < 390) return {phase, 1, random() % 5 * 8 + category};
  if (roll < 399) return {force, random() % 3 / 2, category};
  return {restart};
}

class LedgerModel : public testing::TestWithParam<unsigned> {};

TEST_P(LedgerModel, EveryWindowAgrees) {
  std::mt19937_64 random(GetParam());
  store::Memory reported;
  memory::Ledger ledger([&](const memory::WindowReport& report) { reported = report.memory; });
  NaiveLedger model;
  for (int number = 0; number < 100; ++number) {
    for (auto count = random() % 80; count > 0; --count) {
      const memory::Event event = random_event(random);
      ledger.apply(event);
      model.apply(event);
      if (random() % 30 == 0) ledger.report_provisional();
    }
    const auto window = static_cast<store::MemoryWindow>(random() % 2);
    reported = {};
    ledger.apply({memory::EventKind::boundary, 1, static_cast<std::uint64_t>(window)});
    const store::Memory expected = model.close(window);
    ASSERT_EQ(reported.at_peak, expected.at_peak) << number;
    ASSERT_EQ(reported.max, expected.max) << number;
    ASSERT_EQ(reported.at_end, expected.at_end) << number;
    ASSERT_EQ(reported.peak_phase, expected.peak_phase) << number;
  }
}

INSTANTIATE_TEST_SUITE_P(Seeds, LedgerModel, testing::Range(0U, 6U));

}  // namespace
}  // namespace stepscope::test
