#pragma once

#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>

#include "analyze/summary/summary.hpp"
#include "record/clock/clock.hpp"
#include "steps/assembler.hpp"
#include "store/layout.hpp"

namespace stepscope::test {

namespace fs = std::filesystem;

inline constexpr std::int64_t kGiB = std::int64_t{1} << 30;

inline bool says(const std::string& text, std::string_view part) {
  return text.find(part) != std::string::npos;
}

inline std::string read_file(const fs::path& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

inline void write_file(const fs::path& path, std::string_view bytes) {
  fs::create_directories(path.parent_path());
  std::ofstream(path, std::ios::binary) << bytes;
}

inline double phase_s(const analyze::Summary& summary, std::string_view name) {
  for (const analyze::PhaseTime& phase : summary.throughput.time.phases) {
    if (phase.name == name) return phase.seconds;
  }
  return 0;
}

inline bool has_gap(const analyze::Summary& summary, std::string_view what) {
  return std::ranges::find(summary.gaps, what, &store::GapNote::what) != summary.gaps.end();
}

/// A log with every row and device sample that the assembler gives for it.
struct WholeLog : steps::ProcessLog {
  std::vector<steps::StepRow> steps;
  std::vector<store::DeviceSample> device_samples;
};

inline WholeLog read_whole(const store::LogFile& file) {
  struct Reader : steps::Assembler {
    using Assembler::Assembler;
    void on_step(const steps::StepRow& row) override { whole.steps.push_back(row); }
    void on_device_sample(const store::DeviceSample& each) override {
      whole.device_samples.push_back(each);
    }
    WholeLog whole;
  } reader(file);
  reader.read_all();
  static_cast<steps::ProcessLog&>(reader.whole) = reader.log();
  return reader.whole;
}

/// Gives a test an empty directory, and a clock that moves only by `pass`.
class InDirectory : public testing::Test {
 protected:
  InDirectory() {
    fs::create_directories(directory);
    record::injected_time_ns = 0;
  }
  ~InDirectory() override {
    record::injected_time_ns = -1;
    std::error_code ignored;
    fs::remove_all(directory, ignored);
  }

  static void pass(double seconds) { record::injected_time_ns += std::llround(seconds * 1e9); }
  [[nodiscard]] analyze::Summary summary() const {
    return analyze::summarize(store::find_run(directory));
  }

  fs::path directory = fs::temp_directory_path() / ("stepscope-test-" + std::to_string(::getpid()));
};

}  // namespace stepscope::test
