"""Stand-ins for Liger's kernels, which keep the same tensors: the loss, and the norms, rotations
and gated activations that the Trainer's `use_liger_kernel` fuses along with it. And one for
TRL's loss."""

from __future__ import annotations

import functools
import math
import sys
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from stepscope._plan import kernels
from stepscope._plan.hollow import launch

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from stepscope._patches import Patches

_GATED_PARTS = {"gate_proj", "up_proj", "down_proj", "act_fn"}
# TRL 1.20 makes logits for so many tokens and words at a time.
_TILE_TOKENS, _TILE_WORDS = 4096, 32768
# Without Triton, the gradient of a tile passes through so many float32 tensors of its size.
_TILE_COPIES_ON_CPU = 7


class _Elementwise(torch.autograd.Function):
    """One kernel each way. It keeps its operands, and backward writes over what it has."""

    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor) -> Tensor:
        ctx.save_for_backward(first, second)
        result = torch.empty_like(first)
        launch(kernels.streaming(first, second, result))
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        first, second = ctx.saved_tensors
        launch(kernels.streaming(gradient, first, second, first, second))
        if first.shape == second.shape:
            return first, second
        return gradient, torch.empty_like(second) if ctx.needs_input_grad[1] else None


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        launch(kernels.streaming(query, key, query, key))
        return query.view_as(query), key.view_as(key)

    @staticmethod
    def backward(_: Any, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        launch(kernels.streaming(query, key, query, key))
        return query, key


class _Loss(torch.autograd.Function):
    """Forward makes the gradients already, from logits as large as the hidden states at a time."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        rows = math.ceil(len(hidden) / math.ceil(weight.size(0) / weight.size(1)))
        of_hidden = torch.zeros_like(hidden)
        of_weight = torch.zeros_like(weight) if weight.requires_grad else None
        for chunk in torch.split(hidden, 1 << (rows - 1).bit_length()):
            logits = chunk @ weight.t()
            launch(kernels.streaming(logits, logits))
            of_hidden[: len(chunk)] = logits @ weight
            if of_weight is not None:
                of_weight.addmm_(logits.t(), chunk.to(logits.dtype))
        ctx.save_for_backward(of_hidden, of_weight)
        return hidden.new_empty((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        return ctx.saved_tensors


def _tiles(
    hidden: Tensor, weight: Tensor, dtype: torch.dtype
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The hidden states, the weights and the logits of each tile. All logits share one buffer."""
    buffer = torch.empty(min(len(hidden), _TILE_TOKENS), _TILE_WORDS, dtype=dtype)
    for rows in torch.split(hidden, _TILE_TOKENS):
        tokens = rows.to(dtype)
        for columns in torch.split(weight, _TILE_WORDS):
            words, logits = columns.to(dtype), buffer[: len(rows), : len(columns)]
            launch(kernels.product(tokens, words.t(), logits))
            launch(kernels.streaming(logits, logits))
            yield tokens, words, logits


class _TiledLoss(torch.autograd.Function):
    """It keeps no logits, so backward makes them again. It sums the gradients in float32."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, is_gpu: bool) -> Tensor:
        is_autocast = torch.is_autocast_enabled("cpu")
        ctx.dtype = torch.get_autocast_dtype("cpu") if is_autocast else hidden.dtype
        ctx.copies = 0 if is_gpu else _TILE_COPIES_ON_CPU
        ctx.save_for_backward(hidden, weight)
        for _ in _tiles(hidden, weight, ctx.dtype):
            pass
        return hidden.new_empty((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        hidden, weight = ctx.saved_tensors
        of_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        of_weight = torch.zeros_like(weight, dtype=torch.float32) if weight.requires_grad else None
        for tokens, words, logits in _tiles(hidden, weight, ctx.dtype):
            [torch.zeros_like(logits, dtype=torch.float32) for _ in range(ctx.copies)]
            launch(kernels.product(logits, words, tokens))
            if of_weight is not None:
                launch(kernels.product(logits.t(), tokens, words))
        return (
            of_hidden.to(hidden.dtype),
            None if of_weight is None else of_weight.to(weight.dtype),
            None,
        )


_tiled_loss: Any = _TiledLoss.apply
_elementwise: Any = _Elementwise.apply
_rotation: Any = _Rotation.apply
_loss: Any = _Loss.apply


def _norm(module: Any, hidden: Tensor) -> Any:
    return _elementwise(hidden, module.weight)


def _gated(module: Any, hidden: Tensor) -> Any:
    return module.down_proj(_elementwise(module.gate_proj(hidden), module.up_proj(hidden)))


def _replace_loss(model: Any, patches: Patches, loss_of: Callable[[Tensor, Tensor], Any]) -> None:
    """The output layer passes the hidden states on, and the loss takes them for the logits."""
    head = model.get_output_embeddings()
    if not type(model).__name__.endswith(
        ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
    ):
        raise ValueError("a fused loss is only for a causal language model")
    patches.put(head, "forward", lambda hidden: hidden)
    model.loss_function = lambda logits, *_, **__: loss_of(logits.flatten(0, -2), head.weight)


def tile_loss(model: Any, patches: Patches, *, is_gpu: bool) -> None:
    # TRL copies the hidden states that have labels.
    _replace_loss(
        model, patches, lambda hidden, weight: _tiled_loss(hidden.clone(), weight, is_gpu)
    )


def fuse(model: Any, patches: Patches) -> None:
    _replace_loss(model, patches, _loss)
    for module in model.modules():
        home = sys.modules[type(module).__module__]
        if type(module).__name__.endswith("RMSNorm") and hasattr(module, "weight"):
            patches.put(module, "forward", functools.partial(_norm, module))
        elif {name for name, _ in module.named_children()} == _GATED_PARTS:
            patches.put(module, "forward", functools.partial(_gated, module))
        elif module is model and hasattr(home, "apply_rotary_pos_emb"):
            patches.put(home, "apply_rotary_pos_emb", lambda q, k, *_, **__: _rotation(q, k))
