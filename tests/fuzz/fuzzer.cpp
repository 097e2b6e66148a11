// libFuzzer's entry. An input is one byte that picks a way of reading, and then a forged run.
#include <unistd.h>

#include <cstdint>
#include <string>

#include "fuzz/forged_run.hpp"
#include "fuzz/read_every_way.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace stepscope::fuzz;
  if (size == 0) return 0;
  const std::filesystem::path directory =
      std::filesystem::temp_directory_path() / ("stepscope-fuzz-" + std::to_string(::getpid()));
  forge_run({reinterpret_cast<const char*>(data) + 1, size - 1}, directory / "run");
  read_run(directory / "run", data[0] % count_of_ways());
  std::filesystem::remove_all(directory);
  return 0;
}
