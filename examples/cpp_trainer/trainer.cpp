// Trains a next-character model with softmax and SGD, and records it.   Usage: cpp_trainer DIR
#include <stepscope/recorded_run.hpp>
#include <stepscope/run.hpp>

#include <cmath>
#include <exception>
#include <iostream>
#include <memory_resource>
#include <string_view>
#include <vector>

namespace {

using stepscope::Category;
using stepscope::Phase;
using Floats = std::pmr::vector<float>;

constexpr std::size_t kAlphabet = 128;
constexpr std::size_t kBatch = 64;
constexpr int kSteps = 200;
constexpr std::string_view kText =
    "the quick brown fox jumps over the lazy dog while we measure it. ";

/// An allocator that tells the run about every block.
class ReportedMemory : public std::pmr::memory_resource {
 public:
  explicit ReportedMemory(stepscope::Run& run) : run_(run) {}

 private:
  void* do_allocate(std::size_t bytes, std::size_t alignment) override {
    void* block = std::pmr::new_delete_resource()->allocate(bytes, alignment);
    run_.allocated(block, bytes);
    return block;
  }
  void do_deallocate(void* block, std::size_t bytes, std::size_t alignment) override {
    run_.freed(block);
    std::pmr::new_delete_resource()->deallocate(block, bytes, alignment);
  }
  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override {
    return this == &other;
  }

  stepscope::Run& run_;
};

std::size_t letter(std::size_t position) {
  return static_cast<unsigned char>(kText[position % kText.size()]);
}

/// Fills one row of probabilities for each position, and returns the mean loss.
double forward(const Floats& weights, std::size_t start, Floats& probabilities) {
  probabilities.resize(kBatch * kAlphabet);
  double loss = 0;
  for (std::size_t i = 0; i < kBatch; ++i) {
    const float* logits = &weights[letter(start + i) * kAlphabet];
    float* row = &probabilities[i * kAlphabet];
    float sum = 0;
    for (std::size_t next = 0; next < kAlphabet; ++next) sum += row[next] = std::exp(logits[next]);
    for (std::size_t next = 0; next < kAlphabet; ++next) row[next] /= sum;
    loss -= std::log(row[letter(start + i + 1)]);
  }
  return loss / kBatch;
}

void backward(const Floats& probabilities, std::size_t start, Floats& gradients) {
  gradients.resize(kAlphabet * kAlphabet);
  for (std::size_t i = 0; i < kBatch; ++i) {
    float* row = &gradients[letter(start + i) * kAlphabet];
    for (std::size_t next = 0; next < kAlphabet; ++next)
      row[next] += probabilities[i * kAlphabet + next];
    row[letter(start + i + 1)] -= 1;
  }
}

void train(const char* directory) {
  stepscope::Run run(directory, {.config_json = R"({"learning_rate": 0.1})"});
  ReportedMemory memory(run);
  Floats weights(kAlphabet * kAlphabet, &memory);
  run.categorize(weights.data(), Category::parameters);
  run.set_parameter_counts(std::ssize(weights), std::ssize(weights));

  for (std::size_t start = 0; start < kSteps * kBatch; start += kBatch) {
    double loss = 0;
    {
      const auto step = run.step();
      run.count_tokens({.samples = 1, .slots = kBatch, .real = kBatch, .supervised = kBatch});
      Floats probabilities(&memory);
      Floats gradients(&memory);
      {
        const auto phase = run.phase(Phase::forward);
        loss = forward(weights, start, probabilities);
      }
      {
        const auto phase = run.phase(Phase::backward);
        backward(probabilities, start, gradients);
        run.categorize(gradients.data(), Category::gradients);
      }
      const auto phase = run.phase(Phase::optimizer);
      for (std::size_t i = 0; i < weights.size(); ++i) weights[i] -= 0.1F * gradients[i];
    }
    run.log({{"loss", loss}});  // At the step that has just ended.
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const char* directory = argc > 1 ? argv[1] : "runs/cpp";
    train(directory);
    std::cout << stepscope::RecordedRun(directory).summary_text();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
