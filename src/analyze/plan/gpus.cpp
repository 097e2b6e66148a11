#include "analyze/plan/gpus.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "stepscope/types.hpp"

namespace stepscope::analyze {
namespace {

// The first match wins. A name's first word with a digit is its model, and cannot be left out.
constexpr auto kGpus = std::to_array<Gpu>({
    {"B200", 178.3, 8000, 100, "SXM SXM6 180GB 192GB"},
    {"GH200 96GB", 94.5, 4000, 90, "480GB"},
    {"H200", 139.8, 4800, 90, "SXM SXM5 141GB HBM3E"},
    {"H200 NVL", 139.8, 4800, 90, "141GB"},
    {"H100 SXM", 79.1, 3350, 90, "SXM5 80GB HBM3"},
    {"H100 PCIe", 79.1, 2000, 90, "80GB"},
    {"H100 NVL", 93.1, 3900, 90, "94GB"},
    {"H800 SXM", 79.1, 3350, 90, "SXM5 80GB"},
    {"A100 SXM4 80GB", 79.1, 2039, 80, "SXM"},
    {"A100 SXM4 40GB", 39.4, 1555, 80, "SXM"},
    {"A100 PCIe 80GB", 79.1, 1935, 80},
    {"A100 PCIe 40GB", 39.4, 1555, 80},
    {"A800 SXM4 80GB", 79.1, 2039, 80, "SXM"},
    {"A40", 44.3, 696, 86, "48GB"},
    {"A10", 22.0, 600, 86, "24GB"},
    {"A10G", 22.0, 600, 86, "24GB"},
    {"L40S", 44.3, 864, 89, "48GB"},
    {"L40", 44.3, 864, 89, "48GB"},
    {"L4", 22.0, 300, 89, "24GB"},
    {"RTX A6000", 47.4, 768, 86, "48GB"},
    {"RTX 6000 Ada", 47.4, 960, 89, "GENERATION 48GB"},
    {"RTX PRO 6000 Workstation", 95.0, 1792, 120, "BLACKWELL EDITION 96GB"},
    {"RTX 5090", 31.3, 1792, 120, "32GB"},
    {"RTX 4090", 23.5, 1008, 89, "24GB"},
    {"RTX 3090", 23.5, 936, 86, "24GB"},
    {"T4", 14.5, 320, 75, "16GB"},
    {"V100 SXM2 16GB", 15.7, 900, 70, "SXM"},
    {"V100 SXM2 32GB", 31.7, 900, 70, "SXM"},
    {"V100 PCIe 16GB", 15.7, 900, 70},
    {"V100 PCIe 32GB", 31.7, 900, 70},
});

constexpr std::size_t kLongestName = 80;

/// Its letters and digits, in capitals.
std::string squeezed(std::string_view text) {
  std::string kept;
  for (const unsigned char c : text.substr(0, kLongestName)) {
    if (std::isalnum(c) != 0) kept += static_cast<char>(std::toupper(c));
  }
  return kept;
}

std::vector<std::string> words_of(const Gpu& gpu) {
  std::vector<std::string> words;
  std::istringstream text(fmt::format("{} {} NVIDIA GEFORCE TESLA", gpu.name, gpu.other_words));
  for (std::string word; text >> word;) {
    words.push_back(squeezed(word));
    if (!word.ends_with("GB")) continue;
    for (const char* unit : {"", "G", "GIB"})
      words.push_back(word.substr(0, word.size() - 2) + unit);
  }
  return words;
}

std::string model_of(const Gpu& gpu) {
  const std::vector<std::string> words = words_of(gpu);
  return *std::ranges::find_if(words, [](const std::string& word) {
    return word.find_first_of("0123456789") != std::string::npos;
  });
}

bool is_made_of(std::string_view text, const std::vector<std::string>& words) {
  return text.empty() || std::ranges::any_of(words, [&](const std::string& word) {
           return text.starts_with(word) && is_made_of(text.substr(word.size()), words);
         });
}

/// The fewest edits that make `pattern` a part of `text`.
std::size_t edits_to_find(std::string_view pattern, std::string_view text) {
  std::vector<std::size_t> row(text.size() + 1);
  for (const char wanted : pattern) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const std::size_t replaced = diagonal + (text[i - 1] == wanted ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({replaced, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return std::ranges::min(row);
}

}  // namespace

std::optional<Gpu> find_gpu(std::string_view typed) {
  const std::string text = squeezed(typed);
  const auto* gpu = std::ranges::find_if(kGpus, [&text](const Gpu& known) {
    return text.find(model_of(known)) != std::string::npos && is_made_of(text, words_of(known));
  });
  return gpu != kGpus.end() ? std::optional(*gpu) : std::nullopt;
}

Gpu gpu_named(std::string_view typed) {
  if (const std::optional<Gpu> gpu = find_gpu(typed)) return *gpu;
  auto nearest = kGpus;
  std::ranges::stable_sort(nearest, {}, [text = squeezed(typed)](const Gpu& gpu) {
    const std::string model = model_of(gpu);
    return static_cast<double>(edits_to_find(model, text) + 1) /
           static_cast<double>(model.size() + 1);
  });
  throw Error(fmt::format("no GPU that plan knows is called '{}'; the nearest are {}, {} and {}",
                          typed.substr(0, kLongestName), nearest[0].name, nearest[1].name,
                          nearest[2].name));
}

}  // namespace stepscope::analyze
