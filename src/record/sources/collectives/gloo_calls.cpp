#include "record/sources/collectives/gloo_calls.hpp"

#include <array>
#include <span>

#include "record/sources/collectives/collective_totals.hpp"
#include "record/sources/memory/tap_hook.hpp"

namespace stepscope::record {
namespace {

/// at::Tensor. The C interface takes its address.
struct Tensor {
  void* implementation;
};
using Tensors = std::vector<Tensor>;

/// c10::intrusive_ptr<Work>, which is returned in memory. It passes through us, and is never ours.
struct Work {
  ~Work() {}  // NOLINT(modernize-use-equals-default): a trivial one would put it in a register.
  void* pointer;
};

/// The functions aoti_torch_*. Those that ask a tensor return 0 on success.
struct TensorFunctions {
  int (*get_numel)(const Tensor*, std::int64_t*);
  int (*get_dim)(const Tensor*, std::int64_t*);
  int (*get_dtype)(const Tensor*, std::int32_t*);
  int (*get_layout)(const Tensor*, std::int32_t*);
  int (*get_data_ptr)(const Tensor*, void**);
  int (*get_storage_offset)(const Tensor*, std::int64_t*);
  int (*get_storage_size)(const Tensor*, std::int64_t*);
  std::size_t (*dtype_element_size)(std::int32_t);
  std::int32_t (*layout_strided)();

  bool find(std::string_view library) {
    const auto look_up = [library]<class Function>(Function*& function, const std::string& name) {
      function =
          reinterpret_cast<Function*>(system::find_symbol(library, ("aoti_torch_" + name).c_str()));
      return function != nullptr;
    };
    return look_up(get_numel, "get_numel") && look_up(get_dim, "get_dim") &&
           look_up(get_dtype, "get_dtype") && look_up(get_layout, "get_layout") &&
           look_up(get_data_ptr, "get_data_ptr") &&
           look_up(get_storage_offset, "get_storage_offset") &&
           look_up(get_storage_size, "get_storage_size") &&
           look_up(dtype_element_size, "dtype_element_size") &&
           look_up(layout_strided, "layout_strided");
  }
};

/// By c10::ScalarType, whose numbers are in saved models and so cannot change.
constexpr std::array<std::string_view, 16> kDtypes = {
    "uint8",     "int8",      "int16",      "int32", "int64", "float16", "float32", "float64",
    "complex32", "complex64", "complex128", "bool",  "qint8", "quint8",  "qint32",  "bfloat16"};

enum class Method : std::uint8_t { all_reduce, broadcast, all_gather, all_gather_into_tensor };

struct MethodNames {
  Method method;
  const char* op;
  const char* function;
  const char* c10d_operator;
  const char* symbol;
};

// torch 2.14 renamed the last.
constexpr std::array<MethodNames, 5> kMethods = {{
    {Method::all_reduce, "all_reduce", "all_reduce", "allreduce_",
     "_ZN4c10d16ProcessGroupGloo9allreduceERSt6vectorIN2at6TensorESaIS3_EERKNS_"
     "16AllreduceOptionsE"},
    {Method::broadcast, "broadcast", "broadcast", "broadcast_",
     "_ZN4c10d16ProcessGroupGloo9broadcastERSt6vectorIN2at6TensorESaIS3_EERKNS_"
     "16BroadcastOptionsE"},
    {Method::all_gather, "all_gather", "all_gather", "allgather_",
     "_ZN4c10d16ProcessGroupGloo9allgatherERSt6vectorIS1_IN2at6TensorESaIS3_EESaIS5_EERS5_RKNS_"
     "16AllgatherOptionsE"},
    {Method::all_gather_into_tensor, "all_gather", "all_gather_into_tensor", "_allgather_base_",
     "_ZN4c10d16ProcessGroupGloo15_allgather_baseERN2at6TensorES3_RKNS_16AllgatherOptionsE"},
    {Method::all_gather_into_tensor, "all_gather", "all_gather_into_tensor", "_allgather_base_",
     "_ZN4c10d16ProcessGroupGloo17all_gather_singleERN2at6TensorES3_RKNS_16AllgatherOptionsE"},
}};

struct CallListener {
  std::mutex mutex;
  CollectiveTotals* totals = nullptr;
  TensorFunctions torch{};
  std::array<memory::Hook, kMethods.size()> hooks{};
  ForkWatch fork;
};

// Never destroyed: a call may be under way while the process ends.
CallListener& call_listener() {
  static auto* const only = new CallListener;
  return *only;
}

thread_local int counted_depth = 0;

struct Measured {
  std::int64_t elements = 0;
  std::int64_t bytes = 0;
  std::string_view dtype;
  bool is_sparse = false;

  Measured& add(const TensorFunctions& torch, std::span<const Tensor> tensors) {
    for (const Tensor& tensor : tensors) {
      std::int64_t count = 0;
      std::int32_t type = 0;
      std::int32_t layout = 0;
      if (tensor.implementation == nullptr || torch.get_numel(&tensor, &count) != 0 ||
          torch.get_dtype(&tensor, &type) != 0 || torch.get_layout(&tensor, &layout) != 0) {
        continue;
      }
      const auto place = static_cast<std::size_t>(type);
      dtype = place < kDtypes.size() ? kDtypes[place] : "";
      is_sparse |= layout != torch.layout_strided();
      if (is_sparse) continue;
      elements += count;
      bytes += count * static_cast<std::int64_t>(torch.dtype_element_size(type));
    }
    return *this;
  }
};

// DDP shows its buckets to no one else. Tensor parallelism reduces activations, never flat.
void tag_if_bucket(const CallListener& shared, const Tensors& tensors, const Measured& payload) {
  const TensorFunctions& torch = shared.torch;
  const Tensor* tensor = tensors.data();
  std::int64_t dimensions = 0;
  std::int64_t offset = 0;
  std::int64_t bytes = 0;
  void* data = nullptr;
  if (payload.elements > 0 && payload.dtype.find("float") != std::string_view::npos &&
      torch.get_dim(tensor, &dimensions) == 0 && dimensions == 1 &&
      torch.get_storage_offset(tensor, &offset) == 0 &&
      torch.get_storage_size(tensor, &bytes) == 0 && torch.get_data_ptr(tensor, &data) == 0) {
    shared.totals->tag_bucket(
        static_cast<char*>(data) - offset * (payload.bytes / payload.elements), bytes);
  }
}

void count_call(const MethodNames& names, const void* first, const void* second) {
  CallListener& shared = call_listener();
  if (counted_depth > 0 || shared.fork.forked()) return;
  const std::scoped_lock lock(shared.mutex);
  if (shared.totals == nullptr || !shared.totals->is_training_thread()) return;
  Measured payload;
  Measured input;
  if (names.method == Method::all_gather_into_tensor) {
    payload.add(shared.torch, {static_cast<const Tensor*>(first), 1});
    input.add(shared.torch, {static_cast<const Tensor*>(second), 1});
  } else if (names.method == Method::all_gather) {
    for (const Tensors& outputs : *static_cast<const std::vector<Tensors>*>(first)) {
      payload.add(shared.torch, outputs);
    }
    input.add(shared.torch, *static_cast<const Tensors*>(second));
  } else {
    input = payload.add(shared.torch, *static_cast<const Tensors*>(first));
  }
  if (payload.is_sparse) shared.totals->note_uncounted_bytes();
  const auto kind = shared.totals->add_kind(names.op, names.function, payload.dtype);
  if (!kind) return;
  const store::PhaseId phase = shared.totals->add_call(*kind, payload.bytes, input.elements);
  if (names.method == Method::all_reduce && phase == store::id_of(Phase::backward)) {
    tag_if_bucket(shared, *static_cast<const Tensors*>(first), payload);
  }
}

struct CountedCall {
  CountedCall() { GlooCalls::enter_counted_call(); }
  CountedCall(const CountedCall&) = delete;
  CountedCall& operator=(const CountedCall&) = delete;
  ~CountedCall() { GlooCalls::leave_counted_call(); }
};

// A method with two arguments ignores the register that holds a third. The original may throw.
template <std::size_t kHook>
Work on_collective(void* group, const void* first, const void* second, const void* third) {
  count_call(kMethods[kHook], first, second);
  const CountedCall counted;
  return call_listener().hooks[kHook].next<decltype(on_collective<kHook>)>()(group, first, second,
                                                                             third);
}

}  // namespace

void GlooCalls::enter_counted_call() { ++counted_depth; }
void GlooCalls::leave_counted_call() { --counted_depth; }

std::unique_ptr<GlooCalls> GlooCalls::attach(CollectiveTotals& totals, std::string_view library) {
  const auto replacements = []<std::size_t... kHook>(std::index_sequence<kHook...>) {
    return std::array{reinterpret_cast<void*>(&on_collective<kHook>)...};
  }(std::make_index_sequence<kMethods.size()>());
  CallListener& shared = call_listener();
  if (shared.fork.forked()) return nullptr;
  const std::scoped_lock lock(shared.mutex);
  if (shared.totals != nullptr || !shared.torch.find(library)) return nullptr;
  std::unique_ptr<GlooCalls> calls(new GlooCalls);
  for (std::size_t i = 0; i < kMethods.size(); ++i) {
    shared.hooks[i].symbol = kMethods[i].symbol;
    if (system::find_symbol(library, kMethods[i].symbol) != nullptr &&
        shared.hooks[i].install(library, replacements[i],
                                system::ImportPatch::Slots::vtables_too)) {
      calls->operators_.emplace_back(kMethods[i].c10d_operator);
    }
  }
  shared.totals = &totals;
  return calls;
}

GlooCalls::~GlooCalls() {
  if (fork_.forked()) return;
  CallListener& shared = call_listener();
  const std::scoped_lock lock(shared.mutex);
  shared.totals = nullptr;
  for (memory::Hook& hook : shared.hooks) hook.remove();
}

}  // namespace stepscope::record
