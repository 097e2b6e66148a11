#include "stepscope/run.hpp"

#include <exception>

#include "record/recorder.hpp"

namespace stepscope {
namespace {

using record::Recorder;

/// The one guard at the edge of the C++ API: nothing that happens inside reaches the trainer.
template <class Action>
void guarded(Recorder& recorder, Action action) noexcept {
  if (!recorder.is_active()) return;
  try {
    action();
  } catch (const std::exception& error) {
    recorder.journal().write_fault("recording", error.what());
  }
}

void push_event(Recorder& recorder, memory::EventKind kind, const void* address,
                std::uint64_t value) {
  if (!recorder.is_active()) return;
  recorder.memory_events().push({kind, reinterpret_cast<std::uintptr_t>(address), value});
}

}  // namespace

std::string_view version() { return STEPSCOPE_VERSION; }

Run::Scope::Scope(Recorder& recorder, bool is_step)
    : recorder_(recorder), is_step_(is_step), exceptions_(std::uncaught_exceptions()) {}

Run::Scope::~Scope() {
  guarded(recorder_, [this] {
    const bool by_exception = std::uncaught_exceptions() > exceptions_;
    if (!is_step_) {
      recorder_.pop_phase(by_exception);
    } else if (by_exception) {
      recorder_.mark_exception();
      recorder_.steps().abandon_step();
    } else {
      recorder_.steps().end_step();
    }
  });
}

Run::Run(const std::filesystem::path& directory, const RunOptions& options)
    : recorder_(std::make_unique<Recorder>(directory, record::AttemptOptions{options})),
      exceptions_(std::uncaught_exceptions()) {
  guarded(*recorder_, [this] {
    recorder_->steps().use_explicit_steps();
    recorder_->journal().write(store::to_note(store::MemoryNote{"cpu", "reported"}));
  });
}

Run::~Run() { close(std::uncaught_exceptions() > exceptions_ ? Status::failed : Status::finished); }

Run::Scope Run::step() {
  guarded(*recorder_, [this] { recorder_->steps().begin_step(); });
  return {*recorder_, /*is_step=*/true};
}

Run::Scope Run::phase(Phase phase) {
  guarded(*recorder_, [&] { recorder_->steps().push(store::id_of(phase)); });
  return {*recorder_, /*is_step=*/false};
}

Run::Scope Run::phase(std::string_view name, bool in_step) {
  guarded(*recorder_, [&] { recorder_->push_phase(name, in_step); });
  return {*recorder_, /*is_step=*/false};
}

void Run::count_tokens(const TokenCounts& counts) {
  guarded(*recorder_, [&] { recorder_->steps().count_tokens(counts); });
}

void Run::log(std::span<const Metric> metrics, std::optional<std::int64_t> step) {
  guarded(*recorder_, [&] { recorder_->log(metrics, step); });
}

void Run::set_parameter_counts(std::int64_t parameters, std::int64_t trainable_parameters) {
  guarded(*recorder_, [&] {
    recorder_->journal().write(
        store::to_note(store::ModelNote{"", parameters, trainable_parameters}));
  });
}

void Run::allocated(const void* address, std::size_t bytes) {
  push_event(*recorder_, memory::EventKind::allocate, address, bytes);
}

void Run::freed(const void* address) {
  push_event(*recorder_, memory::EventKind::free, address, 0);
}

void Run::categorize(const void* address, Category category) {
  push_event(*recorder_, memory::EventKind::categorize, address, store::index_of(category));
}

void Run::close(Status status) {
  guarded(*recorder_, [&] { recorder_->close(status, {}); });
}

const std::filesystem::path& Run::directory() const { return recorder_->directory(); }

}  // namespace stepscope
