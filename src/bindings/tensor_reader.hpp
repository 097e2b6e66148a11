// The work on tensors that every step does, kept out of the interpreter.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include "bindings/bindings.hpp"
#include "bindings/dense_tensor.hpp"
#include "record/sources/tokens/batch_counts.hpp"

namespace stepscope::bindings {

inline constexpr std::int64_t kIgnoredLabel = -100;

inline record::ElementType integer_type(unsigned bytes) {
  return static_cast<record::ElementType>(std::countr_zero(bytes));
}

class TensorReader {
 public:
  using EventKind = memory::EventKind;
  using Grid = record::Grid;

  TensorReader(record::Recorder& recorder, nb::handle tensor_type)
      : recorder_(recorder), tensors_(tensor_type) {}

  /// Counts the usual padded batch: `input_ids`, with `attention_mask` and `labels` of its shape or
  /// without, in host memory, and no other tensor that could say more. False for any other.
  /// It leaves the batch pending, for `FlopEstimator::estimate`.
  bool count_padded_batch(const nb::dict& named, bool drops_first_label) {
    static const std::array kNames = {interned("input_ids"), interned("attention_mask"),
                                      interned("labels")};
    std::array<std::optional<Grid>, kNames.size()> grids;
    const auto& [ids, mask, labels] = grids;
    for (const auto [name, value] : named) {
      const auto* known =
          std::ranges::find_if(kNames, [key = name](nb::handle of) { return of.is(key); });
      if (known == kNames.end()) {
        if (!is_scalar(value)) return false;
      } else if (!value.is_none()) {
        std::optional<Grid>& grid = grids[static_cast<std::size_t>(known - kNames.begin())];
        grid = host_grid(value);
        if (!grid) return false;
      }
    }
    if (!ids || !recorder_.is_active()) return false;
    for (const std::optional<Grid>& grid : grids) {
      if (!grid) continue;
      if (grid->rows != ids->rows || grid->columns != ids->columns) return false;
      push(EventKind::claim_batch, reinterpret_cast<std::uintptr_t>(grid->data), 0);
    }
    TokenCounts counts{ids->rows, ids->rows * ids->columns};
    counts.real = mask ? count_other_than(*mask, 0, 0) : counts.slots;
    if (labels)
      counts.supervised = count_other_than(*labels, kIgnoredLabel, drops_first_label ? 1 : 0);
    recorder_.steps().saw_batch(std::array{ids->rows, ids->columns}, counts);

    record::BatchSize size;
    size[record::Stream::tokens] = {static_cast<double>(ids->rows),
                                    static_cast<double>(ids->columns)};
    if (labels) size[record::Stream::target] = size[record::Stream::tokens];
    recorder_.steps().tokens().flops().set_batch(size);
    return true;
  }

  /// Names the gradients of these parameters. Adds those that it cannot look into to `others`.
  void tag_gradients(nb::handle parameters, std::vector<nb::object>& others) {
    static const nb::handle kGrad = interned("grad");
    for (const nb::handle parameter : parameters) {
      const nb::object grad = nb::getattr(parameter, kGrad);
      if (const std::optional<DenseTensors::View> view = tensors_.view(grad)) {
        push(EventKind::categorize, DenseTensors::address_of(*view),
             store::index_of(Category::gradients));
      } else if (!grad.is_none()) {
        others.push_back(grad);
      }
    }
  }

 private:
  void push(EventKind kind, std::uint64_t address, std::uint64_t value) {
    if (recorder_.is_active()) recorder_.memory_events().push({kind, address, value});
  }

  [[nodiscard]] bool is_scalar(nb::handle value) const {
    if (value.is_none() || PyLong_Check(value.ptr()) || PyFloat_Check(value.ptr())) return true;
    const std::optional<DenseTensors::View> view = tensors_.view(value);
    return view && view->ndim == 0;
  }

  [[nodiscard]] std::optional<Grid> host_grid(nb::handle value) const {
    using Code = nb::dlpack::dtype_code;
    const std::optional<DenseTensors::View> view = tensors_.view(value);
    if (!view || view->ndim != 2 || view->device.device_type != nb::device::cpu::value ||
        view->data == nullptr || view->strides == nullptr) {
      return std::nullopt;
    }
    const auto code = static_cast<Code>(view->dtype.code);
    if (code != Code::Int && code != Code::Bool) return std::nullopt;
    return Grid{static_cast<const char*>(view->data) + view->byte_offset,
                integer_type(view->dtype.bits / 8U),
                view->shape[0],
                view->shape[1],
                view->strides[0],
                view->strides[1]};
  }

  record::Recorder& recorder_;
  DenseTensors tensors_;
};

}  // namespace stepscope::bindings
