#include "steps/live/feed.hpp"

#include "base/sha256.hpp"
#include "stepscope/run.hpp"
#include "store/blocks.hpp"
#include "support.hpp"

namespace stepscope::test {
namespace {

class Following : public InDirectory {
 protected:
  static std::string block_of(std::int64_t step) {
    std::string payload;
    store::append_record(payload, store::Step{.number = step});
    std::string bytes;
    store::append_block(bytes, store::kOutsideStream, payload);
    return bytes;
  }

  /// Each row as its step and the name of its first point.
  static std::vector<std::string> read_all(steps::Feed& feed, std::size_t max_points) {
    std::vector<std::string> seen;
    for (auto rows = feed.read(max_points); !rows.empty(); rows = feed.read(max_points)) {
      for (const steps::TrackerRow& row : rows) {
        seen.push_back(std::to_string(row.step) + " " + row.points.at(0).first);
      }
    }
    return seen;
  }
};

TEST_F(Following, ALogThatGrowsByteByByteGivesEachRecordOnce) {
  const fs::path path = store::log_path(directory / "run", 1, 0);
  write_file(path, "");
  store::RecordReader reader = store::RecordReader::following(path);
  std::vector<std::int64_t> numbers;
  for (const char byte : store::preamble() + block_of(1) + "damage" + block_of(2) + block_of(3)) {
    std::ofstream(path, std::ios::binary | std::ios::app) << byte;
    while (const auto raw = reader.next()) {
      numbers.push_back(raw->as<store::Step>().value_or(store::Step{}).number);
    }
  }
  EXPECT_EQ(numbers, (std::vector<std::int64_t>{1, 2, 3}));
}

TEST_F(Following, AnyCountOfRowsIsACursor) {
  for (const std::int64_t first : {0, 3}) {
    stepscope::Run run(directory, {.resume_from_step = first});
    for (int i = 0; i < 5; ++i) {
      {
        const auto step = run.step();
        pass(1);
      }
      run.log({{"loss", 1}});
    }
  }
  const fs::path run = store::find_run(directory);
  steps::Feed whole(run, 0);
  EXPECT_EQ(whole.status(), Status::running);
  const std::vector<std::string> all = read_all(whole, 1000);
  EXPECT_EQ(whole.status(), Status::finished);
  EXPECT_EQ(whole.bytes_read(), whole.total_bytes());
  EXPECT_EQ(std::ranges::count(all, "4 loss"), 2);
  EXPECT_EQ(std::ranges::count(all, "4 stepscope/step_s"), 2);
  for (std::size_t skipped = 0; skipped <= all.size(); ++skipped) {
    steps::Feed rest(run, 0, skipped);
    EXPECT_TRUE(std::ranges::equal(read_all(rest, 1), std::span(all).subspan(skipped))) << skipped;
  }
}

// Two well-known digests.
TEST(Sha256, IsRightWithAndWithoutTheProcessorsHelp) {
  for (const bool portable : {false, true}) {
    Sha256 small(portable);
    small.add("abc");
    EXPECT_EQ(std::move(small).finish(),
              "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
    Sha256 million(portable);
    for (int i = 0; i < 20'000; ++i) million.add(std::string(50, 'a'));
    EXPECT_EQ(std::move(million).finish(),
              "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0");
  }
}

}  // namespace
}  // namespace stepscope::test
