#include "record/sources/memory/module_scan.hpp"

#include <algorithm>

namespace stepscope::record {
namespace {

// These two keep the record well inside the ring.
constexpr std::size_t kMaxModuleNameBytes = 128;
constexpr std::size_t kMaxShapesInAll = 32'768;

}  // namespace

ModuleScan::ModuleScan(Recorder& recorder, const std::vector<std::string>& names)
    : recorder_(recorder), record_{recorder.steps().current_step()} {
  for (const std::string& name : names) {
    if (record_.modules.size() == store::kMaxModules) break;
    record_.modules.push_back({name.substr(0, kMaxModuleNameBytes)});
  }
}

void ModuleScan::enter(store::ModuleId module, bool in_backward) {
  if (!accepts(module)) return;
  const std::int64_t now_ns = recorder_.steps().now_ns();
  if (current_ != store::kNoModule) {
    store::ScannedModule& left = record_.modules[current_];
    (in_backward_ ? left.backward_ns : left.forward_ns) += now_ns - since_ns_;
  }
  current_ = module;
  in_backward_ = in_backward;
  since_ns_ = now_ns;
  recorder_.memory_events().push(
      {memory::EventKind::module, static_cast<std::uint64_t>(now_ns), module});
}

void ModuleScan::add_shape(store::ModuleId module, store::TensorShape shape) {
  if (!accepts(module)) return;
  std::vector<store::TensorShape>& shapes = record_.modules[module].shapes;
  const auto same = [&shape](const store::TensorShape& known) {
    return known.bytes == shape.bytes && known.is_weight == shape.is_weight;
  };
  if (std::ranges::any_of(shapes, same)) return;
  shapes.push_back(std::move(shape));
  if (shapes.size() >
      std::min(store::kMaxShapesPerModule, kMaxShapesInAll / record_.modules.size())) {
    shapes.erase(std::ranges::min_element(shapes, {}, &store::TensorShape::bytes));
  }
}

void ModuleScan::assign(store::ModuleId module, std::uint64_t address) {
  if (accepts(module)) recorder_.memory_events().push({memory::EventKind::assign, address, module});
}

void ModuleScan::abandon() {
  if (accepts(store::kNoModule)) recorder_.memory_events().push({memory::EventKind::abandon_scan});
  record_.modules.clear();
}

void ModuleScan::finish() {
  if (!accepts(store::kNoModule)) return;
  enter(store::kNoModule, /*in_backward=*/false);
  recorder_.journal().write(record_);
  record_.modules.clear();
}

}  // namespace stepscope::record
