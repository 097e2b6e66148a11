"""Makes torch's CPU operators choose as its CUDA ones do, where that changes what is kept."""

from __future__ import annotations

import contextlib
import functools
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from stepscope._plan import compat, kernels
from stepscope._plan.hollow import launch

if TYPE_CHECKING:
    from collections.abc import Iterator

# From ATen/autocast_mode.h, those that language models use. CUDA's autocast casts the operands of
# the first to float32, and asks the second for a result in float32. The CPU's does neither.
_IN_FLOAT32 = (
    "exp expm1 group_norm layer_norm log log1p logsumexp pow.Scalar pow.Tensor_Scalar "
    "pow.Tensor_Tensor reciprocal rms_norm rsqrt softplus"
).split()
_TO_FLOAT32 = "cumsum linalg_vector_norm log_softmax.int softmax.int sum sum.dim_IntList".split()
_WIDEST_FLASH_HEAD = 256
_FLASH = "rehearsed_kernel"


class _FusedAttention(torch.autograd.Function):
    """It keeps its operands, its output and a number for each query, and never the scores."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, seen: float
    ) -> Tensor:
        rows, heads, length, _ = query.shape
        output = query.new_empty(rows, length, heads, value.size(-1)).transpose(1, 2)
        sums = query.new_empty(rows, heads, length, dtype=torch.float32)
        ctx.save_for_backward(query, key, value, bias, output, sums)
        ctx.seen = seen
        launch(kernels.attention(query, key, seen=seen))
        return output

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, bias, _, _ = ctx.saved_tensors
        gradients = [torch.empty_like(tensor) for tensor in (query, key, value)]
        # Queries are summed in float32, and shared keys and values once for each head.
        scratch = [torch.empty_like(query, dtype=torch.float32)]
        if key.size(1) != query.size(1):
            scratch += [torch.empty_like(query), torch.empty_like(query)]
        launch(kernels.attention(query, key, seen=ctx.seen, is_backward=True))
        if ctx.needs_input_grad[3]:
            return *gradients, bias.new_empty(*query.shape[:3], key.size(2)), None
        return *gradients, None, None


_fused_attention: Any = _FusedAttention.apply


def _attention(
    capability: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), float("-inf"))
    # The memory-efficient kernel takes nearly all that flash does not, but no shared heads.
    takes_flash = (
        capability >= 80
        and query.element_size() == 2
        and mask is None
        and query.size(-1) <= _WIDEST_FLASH_HEAD
    )
    if query.dim() == 4 and (takes_flash or key.size(1) == query.size(1)):
        return _fused_attention(query, key, value, mask, 0.5 if is_causal else 1.0)
    return compat.math_attention(query, key, value, mask, dropout, is_causal, **options)[0]


def _flash_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
) -> tuple[Tensor, None]:
    """As transformers calls the flash-attn package, which needs no mask for a sliding window."""
    if torch.is_autocast_enabled("cpu"):
        query, key, value = (t.to(torch.get_autocast_dtype("cpu")) for t in (query, key, value))
    window = min((options.get("sliding_window") or key.size(2)) / key.size(2), 1.0)
    seen = window - window**2 / 2 if getattr(module, "is_causal", True) else window
    return _fused_attention(query, key, value, None, seen).transpose(1, 2), None


def flash_implementation() -> str:
    """The `attn_implementation` that stands for flash-attn's."""
    transformers.AttentionInterface.register(_FLASH, _flash_attention)
    return _FLASH


def _dropout(values: Tensor, share: float, is_training: bool) -> Tensor:
    """Its mask has a byte for each element, where the CPU's has a float."""
    return torch.native_dropout(values, share, True)[0] if is_training and share else values


def _in_float32(operator: Any, *args: Any, **kwargs: Any) -> Any:
    with compat.without_autocast():
        cast = (a.float() if isinstance(a, Tensor) and a.is_floating_point() else a for a in args)
        return operator(*cast, **kwargs)


def _to_float32(operator: Any, *args: Any, **kwargs: Any) -> Any:
    is_given = any(isinstance(a, torch.dtype) for a in (*args, *kwargs.values()))
    if args[0].is_floating_point() and not is_given:
        kwargs["dtype"] = torch.float32
    with compat.without_autocast():
        return operator(*args, **kwargs)


def _cross_entropy(logits: Tensor, target: Tensor, *options: Any) -> Any:
    """CUDA's autocast leaves its softmax in the logits' dtype, and casts only what follows."""
    with compat.without_autocast():
        logarithms = functional.log_softmax(logits, 1).float()
        return torch.ops.aten.nll_loss_nd(logarithms, target, *options[:3])


@contextlib.contextmanager
def as_on_gpu(capability: int) -> Iterator[None]:
    with compat.replacing_operators() as replace:
        attention = functools.partial(_attention, capability)
        replace("scaled_dot_product_attention", "AutogradCPU", attention)
        replace("dropout", "AutogradCPU", _dropout)
        replace("cross_entropy_loss", "AutocastCPU", _cross_entropy)
        for names, policy in ((_IN_FLOAT32, _in_float32), (_TO_FLOAT32, _to_float32)):
            for name in names:
                packet, _, overload = name.partition(".")
                operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
                replace(name, "AutocastCPU", functools.partial(policy, operator))
        yield
