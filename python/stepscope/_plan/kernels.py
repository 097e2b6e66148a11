"""The work of the GPU kernel behind an operator: its FLOPs, the bytes that it moves, and its kind.
The core turns these into time."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch

from stepscope._core import Kernel, KernelKind

if TYPE_CHECKING:
    from collections.abc import Sequence

_WITHOUT_KERNEL = frozenset("empty empty_like empty_strided new_empty new_empty_strided".split())
_WRITE_ONLY = frozenset(
    "zeros_like ones_like full_like new_zeros new_ones new_full zero_ fill_ "
    "nll_loss_backward nll_loss_forward".split()
)
_LOOKUPS = frozenset("embedding gather index index_select".split())
_COPIES = frozenset("_to_copy clone copy_".split())
_INDEXING = frozenset("cat _softmax _safe_softmax tril triu".split())
# The place of the left operand.
_PRODUCTS = {"mm": 0, "bmm": 0, "_grouped_mm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1}
# The most that one launch of a `foreach` or fused operator takes.
_TENSORS_A_LAUNCH = 36
_ELEMENTS_A_LAUNCH = 320 * 65536


def _bytes(tensors: Sequence[torch.Tensor]) -> int:
    """Without what an expanded tensor repeats."""
    return sum(
        t.element_size() * math.prod(n for n, step in zip(t.shape, t.stride(), strict=True) if step)
        for t in tensors
    )


def streaming(*touched: torch.Tensor, launches: int = 1) -> Kernel:
    return Kernel(KernelKind.streaming, 0, _bytes(touched), launches, False)


def attention(
    query: torch.Tensor, key: torch.Tensor, *, seen: float, is_backward: bool = False
) -> Kernel:
    """Each query sees the share `seen` of the keys. Backward has five products to forward's two."""
    flops = 2 * query.numel() * key.size(-2) * seen * (5 if is_backward else 2)
    moved = _bytes([query, key]) * (6 if is_backward else 2)
    launches = 3 if is_backward else 1
    return Kernel(KernelKind.attention, flops, moved, launches, query.element_size() == 2)


def product(left: torch.Tensor, right: torch.Tensor, result: torch.Tensor) -> Kernel:
    # Grouped, each row meets one expert's weights: the larger side does not count the experts.
    is_by_expert = left.dim() == right.dim() < result.dim()
    flops = (
        2 * left.numel() * right.size(-1) if is_by_expert else 2 * result.numel() * left.size(-1)
    )
    is_16_bit = left.element_size() == 2
    is_unaligned = is_16_bit and any(max(t.stride()[-2:]) % 2 for t in (left, right, result))
    kind = KernelKind.unaligned_matmul if is_unaligned else KernelKind.matmul
    return Kernel(kind, flops, _bytes([left, right, result]), 1, is_16_bit)


def _is_vectorized(read: Sequence[torch.Tensor], result: torch.Tensor) -> bool:
    """torch's fast elementwise kernels need one dense layout and one dtype, but for a few casts."""
    return _bytes([result]) == result.nbytes and all(
        t.dim() == 0
        or (
            t.shape == result.shape
            and (t.stride() == result.stride() or (t.is_contiguous() and result.is_contiguous()))
            and (t.dtype == result.dtype or (len(read) == 1 and t.dtype == torch.float32))
        )
        for t in read
    )


def kernel_of(
    operator: Any, args: Any, read: list[torch.Tensor], written: list[torch.Tensor]
) -> Kernel | None:
    name = operator.overloadpacket.__name__
    if name in _WITHOUT_KERNEL or not written or not any(t.dim() for t in read + written):
        return None
    if name in _PRODUCTS:
        left, right = args[_PRODUCTS[name] :][:2]
        return product(left, right, written[0])
    if name.startswith("_scaled_dot_product"):  # The CPU's.
        is_backward = name.endswith("backward")
        return attention(*args[is_backward:][:2], seen=0.5, is_backward=is_backward)
    if name.startswith(("_foreach", "_fused_")):
        elements = sum(t.numel() for t in args[0])
        launches = max(len(args[0]) / _TENSORS_A_LAUNCH, elements / _ELEMENTS_A_LAUNCH)
        return streaming(*read, *written, launches=math.ceil(launches))
    if name in _WRITE_ONLY:
        read = []
    elif name in _LOOKUPS:
        read = written
    elif name == "copy_":
        read = read[1:]
    is_elementwise = name in _COPIES or torch.Tag.pointwise in operator.tags
    if name in _INDEXING or (is_elementwise and not _is_vectorized(read, written[0])):
        return Kernel(KernelKind.indexing, written[0].numel(), _bytes(read + written), 1, False)
    if scratch_bytes(name, written):
        return streaming(*read, *written, *read, *written, launches=2)
    return streaming(*read, *written)


def scratch_bytes(name: str, made: list[torch.Tensor]) -> int:
    """What a CUDA operator allocates and frees inside itself, if it is as large as a result."""
    if name == "_safe_softmax":  # A plain softmax, and a mask of the scores that are -inf.
        return made[0].nbytes + made[0].numel()
    return made[0].nbytes if name == "_softmax_backward_data" else 0
