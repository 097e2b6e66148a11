#include "steps/peak_rates.hpp"

#include <algorithm>
#include <array>
#include <string>

namespace stepscope::steps {
namespace {

/// TFLOP/s without sparsity; 0 where the device has no such mode, or no source gives its rate.
struct Device {
  std::string_view model;
  std::string_view variant;
  double bfloat16;
  double float16;
  double tfloat32;
  double float32;
};

// The first match wins, so a variant comes before its model's plain row.
constexpr auto kDevices = std::to_array<Device>({
    {"GB300", "", 2500, 2500, 0, 0},
    {"GB200", "", 2500, 2500, 1250, 80},
    {"B300", "", 2250, 2250, 0, 0},
    {"B200", "", 2250, 2250, 1125, 75},
    {"GH200", "", 989, 989, 494.5, 67},
    {"H200", "NVL", 835.5, 835.5, 417.5, 60},
    {"H200", "", 989, 989, 494.5, 67},
    {"H100", "NVL", 835.5, 835.5, 417.5, 60},
    {"H100", "PCIE", 756, 756, 378, 51.2},
    {"H100", "", 989, 989, 494.5, 67},
    {"H800", "NVL", 835.5, 835.5, 417.5, 60},
    {"H800", "PCIE", 756, 756, 378, 51.2},
    {"H800", "", 989, 989, 494.5, 67},
    {"H20", "", 148, 148, 0, 0},
    {"A100", "", 312, 312, 156, 19.5},
    {"A800", "", 312, 312, 156, 19.5},
    {"A40", "", 149.7, 149.7, 74.8, 37.4},
    {"A10G", "", 70, 70, 35, 35},
    {"A10", "", 125, 125, 62.5, 31.2},
    {"A6000", "", 154.85, 154.85, 77.4, 38.7},
    {"L40S", "", 362, 362, 183, 91.6},
    {"L40", "", 181, 181, 90.5, 90.5},
    {"L4", "", 121, 121, 60, 30.3},
    {"6000 ADA", "", 364.2, 364.2, 182.1, 91.1},
    {"PRO 6000", "MAX Q", 438.9, 438.9, 219.5, 109.7},
    {"PRO 6000", "WORKSTATION", 503.8, 503.8, 251.9, 126},
    {"PRO 6000", "SERVER", 0, 0, 0, 120},
    // A GeForce sums its products in float32, as training does, at half its advertised rate. The
    // models with a D are cut down.
    {"RTX 4090", "D", 0, 0, 0, 0},
    {"RTX 4090", "", 165.2, 165.2, 82.6, 82.6},
    {"RTX 5090", "D", 0, 0, 0, 0},
    {"RTX 5090", "", 209.5, 209.5, 104.8, 104.8},
    {"RTX 3090", "TI", 0, 0, 0, 0},
    {"RTX 3090", "", 71, 71, 35.6, 35.6},
    // These have no TF32, so allowing it changes nothing.
    {"T4", "", 0, 65, 8.1, 8.1},
    {"V100S", "", 0, 130, 16.4, 16.4},
    {"V100", "PCIE", 0, 112, 14, 14},
    {"V100", "SXM2", 0, 125, 15.7, 15.7},
    {"MI250X", "", 191.5, 191.5, 47.9, 47.9},  // Of one of its two dies, which torch sees apart.
    {"MI355X", "", 2500, 2500, 0, 0},
    {"MI350X", "", 2300, 2300, 0, 0},
    {"MI325X", "", 1300, 1300, 653.7, 163.4},
    {"MI300X", "", 1300, 1300, 653.7, 163.4},
});

/// The name's letters and digits in capitals, with a space on either side of each word.
std::string words_of(std::string_view name) {
  std::string words = " ";
  for (const char c : name) {
    const char capital = c >= 'a' && c <= 'z' ? static_cast<char>(c - 'a' + 'A') : c;
    const bool is_kept = (capital >= 'A' && capital <= 'Z') || (c >= '0' && c <= '9');
    words += is_kept ? capital : ' ';
  }
  return words + ' ';
}

/// A virtual GPU's name ends in its memory and a letter for its kind, as "A10-4Q" does.
bool is_virtual(std::string_view words) {
  words.remove_suffix(words.size() - words.find_last_not_of(' ') - 1);
  const std::string_view last = words.substr(words.rfind(' ') + 1);
  return last.size() > 1 && last.find_first_not_of("0123456789") == last.size() - 1 &&
         std::string_view("ABCQ").find(last.back()) != std::string_view::npos;
}

double teraflops(const Device& device, std::string_view precision) {
  if (precision == "bfloat16") return device.bfloat16;
  if (precision == "float16") return device.float16;
  if (precision == "tfloat32") return device.tfloat32;
  return precision == "float32" ? device.float32 : 0;
}

}  // namespace

std::optional<double> peak_rate_of(std::string_view device, std::string_view precision) {
  const std::string words = words_of(device);
  const auto has = [&words](std::string_view word) {
    return word.empty() || words.find(' ' + std::string(word) + ' ') != std::string::npos;
  };
  // A slice of a device, or a cut-down one, carries the name of the whole.
  if (has("MIG") || has("GRID") || has("LAPTOP") || is_virtual(words)) return std::nullopt;
  const auto* row = std::ranges::find_if(
      kDevices, [&has](const Device& known) { return has(known.model) && has(known.variant); });
  if (row == kDevices.end() || teraflops(*row, precision) <= 0) return std::nullopt;
  return teraflops(*row, precision) * 1e12;
}

}  // namespace stepscope::steps
