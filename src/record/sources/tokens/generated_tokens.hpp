// Counts the tokens that a job samples, and gives them to the step in which they arrive.
#pragma once

#include "record/recorder.hpp"

namespace stepscope::record {

class GeneratedTokens : public Source {
 public:
  explicit GeneratedTokens(Recorder& recorder) : recorder_(&recorder) {}

  void add(std::int64_t tokens, std::int64_t slots) {
    waiting_.add(store::StepField::generated_tokens, tokens);
    waiting_.add(store::StepField::generation_slots, slots);
  }

  void end_step(std::int64_t /*settled*/) override {
    if (recorder_ == nullptr || waiting_.empty() || !recorder_->steps().has_step()) return;
    recorder_->steps().amend_last_step(std::exchange(waiting_, {}));
  }

  void stop() override {
    end_step(0);
    recorder_ = nullptr;
  }

 private:
  Recorder* recorder_;
  store::StepFigures waiting_;
};

}  // namespace stepscope::record
