#include "record/sources/collectives/gloo_tap.hpp"

#include "record/sources/collectives/collective_totals.hpp"
#include "system/import_patch.hpp"

namespace stepscope::record {
namespace {

/// static void c10d::ProcessGroupGloo::AsyncWork::execute(const c10::intrusive_ptr<AsyncWork>&)
constexpr const char* kExecuteSymbol =
    "_ZN4c10d16ProcessGroupGloo9AsyncWork7executeERKN3c1013intrusive_ptrIS1_NS2_6detail34intrusive_"
    "target_default_null_typeIS1_EEEE";
using Execute = void(const void*);

struct Listener {
  std::mutex mutex;
  CollectiveTotals* totals = nullptr;
  std::optional<system::ImportPatch> patch;
  std::atomic<Execute*> original{nullptr};
  ForkWatch fork;
};

// Never destroyed: gloo's threads may outlive the statics.
Listener& listener() {
  static auto* const only = new Listener;
  return *only;
}

void tell_totals(void (CollectiveTotals::*event)()) {
  Listener& shared = listener();
  if (shared.fork.forked()) return;  // Its lock may be held by a thread that is gone.
  const std::scoped_lock lock(shared.mutex);
  if (shared.totals != nullptr) (shared.totals->*event)();
}

// The original hands any error to the work's future, and does not throw.
void on_execute(const void* work) {
  tell_totals(&CollectiveTotals::work_began);
  listener().original.load()(work);
  tell_totals(&CollectiveTotals::work_ended);
}

}  // namespace

std::unique_ptr<GlooTap> GlooTap::attach(CollectiveTotals& totals, std::string_view library) {
  Listener& shared = listener();
  if (shared.fork.forked()) return nullptr;
  const std::scoped_lock lock(shared.mutex);
  if (shared.totals != nullptr) return nullptr;
  if (!shared.patch) {
    auto patch = system::ImportPatch::find(library, kExecuteSymbol);
    if (!patch) return nullptr;
    shared.original = reinterpret_cast<Execute*>(patch->original());
    if (!patch->apply(reinterpret_cast<void*>(on_execute))) return nullptr;
    shared.patch = std::move(patch);
  }
  shared.totals = &totals;
  return std::unique_ptr<GlooTap>(new GlooTap);
}

GlooTap::~GlooTap() {
  if (fork_.forked()) return;
  Listener& shared = listener();
  const std::scoped_lock lock(shared.mutex);
  shared.totals = nullptr;
  if (shared.patch && shared.patch->undo()) shared.patch.reset();
}

}  // namespace stepscope::record
