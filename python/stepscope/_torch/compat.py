"""Every private torch name that stepscope uses. tests/python/test_compat.py checks them."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data.dataloader import _BaseDataLoaderIter as LoaderIterator

if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import CodeType

__all__ = ["LoaderIterator", "TorchDispatchMode", "tree_leaves"]

# The method of a module that runs its hooks and its `forward`.
MODULE_CALL = "_call_impl"

FSDP_GROUP_MODULE = "torch.distributed.fsdp._fully_shard._fsdp_param_group"
FSDP_GATHERING_METHODS = ("unshard", "wait_for_unshard")
FSDP_REDUCE = "foreach_reduce"  # Its second argument is the whole gradients.


def compiled_module_type() -> type:
    """The class of what `torch.compile(model)` returns."""
    from torch._dynamo.eval_frame import OptimizedModule

    return OptimizedModule


def has_compiled() -> bool:
    """Whether torch.compile has compiled anything in this process."""
    utils = sys.modules.get("torch._dynamo.utils")
    return utils is not None and bool(utils.counters.get("frames") or utils.counters.get("stats"))


def compiled_frames() -> int:
    """A count that changes whenever torch.compile compiles."""
    utils = sys.modules.get("torch._dynamo.utils")
    counts = [] if utils is None else [utils.counters.get(k, {}) for k in ("frames", "stats")]
    return sum(sum(count.values()) for count in counts)


def is_compiled_function(function: Any) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")


def next_node_number() -> int:
    """The number that autograd will give to the next node made on this thread."""
    return torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def result_shapes(node: Any) -> Iterator[tuple[list[int], torch.dtype]]:
    """The shapes of what a node's forward operator returned. No saved tensor is unpacked."""
    for result in getattr(node, "_input_metadata", ()):
        if not result.is_nested_tensor and result.shape:
            yield result.shape, result.dtype


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether a module, or any part of it, runs through torch.compile."""
    wrapper = compiled_module_type()
    return any(
        isinstance(m, wrapper) or m._compiled_call_impl is not None for m in module.modules()
    )


def never_compile(code: CodeType, *, callees_too: bool) -> None:
    """Keeps torch.compile from treating a call of `code` as a function to compile."""
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        action = frames._FrameAction
        below = action.SKIP if callees_too else action.DEFAULT
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(action.SKIP, below))
    else:
        frames.skip_code(code)


def wrapped_module(module: torch.nn.Module) -> torch.nn.Module | None:
    """The module inside a torch.compile, data-parallel or PEFT wrapper."""
    inner: Any = None
    if isinstance(module, compiled_module_type()):
        inner = module._modules["_orig_mod"]
    elif isinstance(module, (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)):
        inner = module.module
    elif hasattr(type(module), "get_base_model"):
        inner = module.get_base_model()  # type: ignore[operator]
    return inner if isinstance(inner, torch.nn.Module) and inner is not module else None


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def keys_below_backend_select() -> Any:
    return torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


def destroy_library(library: Any) -> None:
    library._destroy()


def is_in_backward() -> bool:
    """Whether autograd's engine is running this thread's code."""
    return torch._C._current_graph_task_id() != -1


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether it stands for a tensor and holds no data."""
    return tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor)


def group_size(boxed_group: Any) -> int:
    return int(torch.distributed.ProcessGroup.unbox(boxed_group).size())


def mesh_of(parameter: Any) -> Any:
    """The device mesh of a DTensor, also of one that was made plain for DDP. Else None."""
    spec = getattr(parameter, "_spec", None) or getattr(parameter, "_st_info", None)
    return getattr(spec, "mesh", None)


def is_fsdp(module: torch.nn.Module) -> bool:
    """Of either version."""
    return hasattr(module, "_get_fsdp_state") or hasattr(module, "_fsdp_wrapped_module")


def fsdp_data_ranks(model: torch.nn.Module) -> Iterator[tuple[int, int]]:
    """The id of each parameter that FSDP2 shards, and the number of its data-parallel ranks."""
    modules: list[Any] = [m for m in model.modules() if hasattr(m, "_get_fsdp_state")]
    for state in (module._get_fsdp_state() for module in modules):
        for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]:
            for parameter in group.fsdp_params if group else ():
                yield id(parameter.sharded_param), parameter.mesh_info.mesh.size()


def flattened_weights(model: torch.nn.Module) -> Iterator[tuple[int, bool]]:
    """The whole size of each weight that FSDP1 has flattened, and whether it is trained."""
    for module in model.modules():
        if (flat := getattr(vars(module).get("_handle"), "flat_param", None)) is not None:
            originals = flat._params or [flat] * len(flat._numels)
            yield from zip(flat._numels, (p.requires_grad for p in originals), strict=True)


def is_flattened(parameter: Any) -> bool:
    return hasattr(parameter, "_fsdp_flattened") or hasattr(parameter, "_is_flat_param")


def hides_categories(model: torch.nn.Module) -> bool:
    """Whether FSDP1 or DeepSpeed trains it. Both mark what they take over."""
    marks = ("ds_id", "ds_grad_is_ready", "_hp_mapping")
    return any(type(m).__name__ == "DeepSpeedEngine" for m in model.modules()) or any(
        is_flattened(p) or any(hasattr(p, mark) for mark in marks) for p in model.parameters()
    )


def dense_parts(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The ordinary tensors that hold the data of a sparse, sharded or quantized one."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(part := getattr(tensor, name), torch.Tensor):
                yield from dense_parts(part)
    elif tensor.layout == torch.sparse_coo:
        yield from (tensor._indices(), tensor._values())
    elif tensor.layout == torch.strided and not torch.nn.parameter.is_lazy(tensor):
        yield tensor
