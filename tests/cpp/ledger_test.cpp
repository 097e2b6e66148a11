#include "record/sources/memory/ledger.hpp"

#include <dlfcn.h>

#include <map>
#include <random>
#include <thread>

#include "record/sources/memory/cpu_tap.hpp"
#include "support.hpp"

namespace stepscope::test {
namespace {

using memory::EventKind;
using store::index_of;

class Ledger : public testing::Test {
 protected:
  void enter(Phase phase, Category category) {
    ledger.apply({EventKind::phase, 1, memory::with_category(store::id_of(phase), category)});
  }
  void allocate(std::uint64_t address, std::uint64_t bytes) {
    ledger.apply({EventKind::allocate, address, bytes});
  }
  void release(std::uint64_t address) { ledger.apply({EventKind::free, address}); }
  void seed(std::uint64_t address, std::uint64_t bytes, Category category) {
    ledger.apply({EventKind::existing, address, memory::with_category(bytes, category)});
  }
  const store::Memory& end_step() {
    ledger.apply({EventKind::boundary, 1, static_cast<std::uint64_t>(store::MemoryWindow::step)});
    return reports.back().memory;
  }

  std::vector<memory::WindowReport> reports;
  memory::Ledger ledger{[this](const memory::WindowReport& report) { reports.push_back(report); }};
};

TEST_F(Ledger, CategoriesGivenAfterThePeakCountAtThePeak) {
  enter(Phase::backward, Category::temporaries);
  allocate(1, 100);
  enter(Phase::optimizer, Category::temporaries);
  allocate(2, 200);
  allocate(3, 1000);
  release(3);
  ledger.apply({EventKind::categorize, 1, index_of(Category::gradients)});
  const store::Memory& memory = end_step();
  EXPECT_EQ(memory.at_peak, (store::BytesByCategory{0, 100, 200, 0, 1000, 0}));
  EXPECT_EQ(memory.peak_phase, store::id_of(Phase::optimizer));
  ASSERT_EQ(reports.back().largest.blocks.size(), 3);
  EXPECT_EQ(reports.back().largest.blocks[1].category, Category::optimizer);
}

TEST_F(Ledger, AReusedAddressIsAnotherBlock) {
  enter(Phase::forward, Category::activations);
  allocate(1, 500);
  release(1);
  enter(Phase::backward, Category::temporaries);
  allocate(1, 40);
  ledger.apply({EventKind::categorize, 1, index_of(Category::gradients)});
  EXPECT_EQ(end_step().max, (store::BytesByCategory{0, 40, 0, 500, 0, 0}));
}

TEST_F(Ledger, ASeededBlockGoesWhenTheModelNoLongerHasIt) {
  seed(1, 100, Category::parameters);
  seed(1, 100, Category::parameters);
  seed(2, 30, Category::parameters);
  ledger.apply({EventKind::walk_complete});
  EXPECT_EQ(store::total(end_step().at_end), 130);
  seed(2, 30, Category::parameters);
  ledger.apply({EventKind::walk_complete});
  EXPECT_EQ(store::total(end_step().at_end), 30);
}

TEST_F(Ledger, AWindowThatIsTooLongIsReportedInPartsWithTheSamePeak) {
  allocate(1, 7);
  for (std::size_t i = 0; i < memory::Ledger::kMaxWindowChanges; ++i) {
    allocate(2, i == 10 ? 1000 : 1);
    release(2);
  }
  EXPECT_EQ(store::total(end_step().at_end), 7);
  ASSERT_EQ(reports.size(), 3);
  EXPECT_EQ(reports[0].memory.window, store::MemoryWindow::part);
  EXPECT_EQ(store::total(reports[0].memory.at_peak), 1007);
}

TEST_F(Ledger, AgreesWithANaiveModelOnRandomEvents) {
  struct Block {
    std::int64_t bytes;
    std::size_t category;
  };
  std::mt19937 random(7);
  std::vector<Block> blocks;
  std::map<std::uint64_t, std::size_t> live;
  enter(Phase::forward, Category::activations);
  for (int step = 0; step < 30; ++step) {
    std::vector<std::pair<std::size_t, int>> changes;
    const auto at_start = live;
    for (int i = 0; i < 2000; ++i) {
      const std::uint64_t address = 64 * (1 + random() % 3000);
      const auto found = live.find(address);
      if (found == live.end()) {
        blocks.push_back(
            {static_cast<std::int64_t>(1 + random() % 999), index_of(Category::activations)});
        allocate(address, static_cast<std::uint64_t>(blocks.back().bytes));
        changes.emplace_back(live[address] = blocks.size() - 1, 1);
      } else if (random() % 4 == 0) {
        blocks[found->second].category = random() % 6;
        ledger.apply({EventKind::categorize, address, blocks[found->second].category});
      } else {
        release(address);
        changes.emplace_back(found->second, -1);
        live.erase(found);
      }
    }
    store::BytesByCategory now{};
    for (const auto& [address, index] : at_start)
      now[blocks[index].category] += blocks[index].bytes;
    store::BytesByCategory at_peak = now;
    store::BytesByCategory max = now;
    for (const auto& [index, sign] : changes) {
      const Block& block = blocks[index];
      max[block.category] =
          std::max(max[block.category], now[block.category] += sign * block.bytes);
      if (store::total(now) > store::total(at_peak)) at_peak = now;
    }
    const store::Memory& memory = end_step();
    ASSERT_EQ(memory.at_peak, at_peak) << step;
    ASSERT_EQ(memory.max, max) << step;
    ASSERT_EQ(memory.at_end, now) << step;
  }
}

TEST(EventQueue, KeepsEveryEventOfSeveralThreadsInEachOnesOrder) {
  constexpr std::uint64_t kEach = 100'000;
  const memory::EventQueue::Handle queue = memory::EventQueue::acquire();
  std::array<std::uint64_t, 4> next{};
  std::vector<std::jthread> threads;
  threads.reserve(next.size());
  for (std::uint64_t thread = 0; thread < next.size(); ++thread) {
    threads.emplace_back([&queue, thread] {
      for (std::uint64_t i = 0; i < kEach; ++i) queue->push({EventKind::allocate, thread, i});
    });
  }
  std::uint64_t seen = 0;
  std::uint64_t out_of_order = 0;
  while (seen + queue->losses() < next.size() * kEach) {
    queue->drain([&](const memory::Event& event) {
      out_of_order += event.value != next[event.subject]++ ? 1 : 0;
      ++seen;
    });
  }
  EXPECT_EQ(queue->losses(), 0);
  EXPECT_EQ(out_of_order, 0);
}

TEST(EventQueue, CountsWhatAStalledConsumerCosts) {
  const memory::EventQueue::Handle queue = memory::EventQueue::acquire();
  for (std::size_t i = 0; i < memory::EventQueue::kCapacity + 5000; ++i)
    queue->push({EventKind::free, 1});
  EXPECT_EQ(queue->losses(), 5000);
}

void expect_tapped(const std::string& library, memory::TapPoint point) {
  void* handle = ::dlopen((fs::path(FAKES_DIRECTORY) / library).c_str(), RTLD_LAZY);
  ASSERT_NE(handle, nullptr);
  const auto allocate_and_free =
      reinterpret_cast<void (*)(std::size_t)>(::dlsym(handle, "allocate_and_free"));
  const memory::EventQueue::Handle queue = memory::EventQueue::acquire();
  {
    const auto tap = memory::CpuTap::attach(point, *queue, library);
    ASSERT_NE(tap, nullptr);
    EXPECT_EQ(memory::CpuTap::attach(point, *queue, library), nullptr);
    allocate_and_free(100);
    allocate_and_free(200);  // Lazy binding would have overwritten the patch by now.
  }
  allocate_and_free(300);
  std::vector<std::uint64_t> sizes;
  queue->drain([&sizes](const memory::Event& event) { sizes.push_back(event.value); });
  EXPECT_EQ(sizes, (std::vector<std::uint64_t>{100, 0, 200, 0})) << library;
  ::dlclose(handle);
}

TEST(CpuTap, SeesALibrarysCallsUntilItIsRemovedHoweverTheyAreBound) {
  for (const char* library : {"libfake_c10_lazy.so", "libfake_c10_now.so"}) {
    expect_tapped(library, memory::TapPoint::allocator);
    expect_tapped(library, memory::TapPoint::libc);
  }
  const memory::EventQueue::Handle queue = memory::EventQueue::acquire();
  EXPECT_EQ(memory::CpuTap::attach(memory::TapPoint::allocator, *queue, "libabsent.so"), nullptr);
}

}  // namespace
}  // namespace stepscope::test
