#include "record/sources/device/cuda_events.hpp"

#include <cmath>

namespace stepscope::record {

bool CudaEvents::record(std::uint32_t slot) {
  if (slot < events_.size() && stream_ && runtime_->stream() == stream_ &&
      runtime_->record(events_[slot], *stream_)) {
    return true;
  }
  stream_.reset();
  if (!torch_->record(slot)) return false;
  if (!runtime_->is_trusted()) return true;
  const std::optional<SharedEvents::Handles> handles = torch_->handles(slot);
  if (handles && slot <= events_.size()) {
    if (slot == events_.size()) events_.push_back(handles->event);
    stream_ = handles->stream;
  } else {
    runtime_->distrust();
  }
  return true;
}

std::optional<std::int64_t> CudaEvents::elapsed_ns(std::uint32_t from, std::uint32_t to) {
  if (std::max(from, to) >= events_.size() || !runtime_->stream()) {
    return torch_->elapsed_ns(from, to);
  }
  const std::optional<float> ms = runtime_->elapsed_ms(events_[from], events_[to]);
  if (!ms) return runtime_->is_trusted() ? std::nullopt : torch_->elapsed_ns(from, to);
  const std::int64_t ns = std::llround(static_cast<double>(*ms) * 1e6);
  if (readings_to_check_ == 0) return ns;
  --readings_to_check_;
  const std::optional<std::int64_t> torchs = torch_->elapsed_ns(from, to);
  if (torchs != ns) runtime_->distrust();
  return torchs;
}

}  // namespace stepscope::record
