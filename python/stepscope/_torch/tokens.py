"""Finds the tokens in the arguments of a model's call. docs/metrics.md has the rules.

The usual batches never come here: src/bindings/training/tensor_reader.hpp counts them.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from stepscope import _core
from stepscope._torch import stored, transfer

# A count, a scalar tensor that will hold it, or None if it cannot be known.
Count = int | torch.Tensor | None

_ID_TYPES = (torch.int64, torch.int32)
_NATIVE_TYPES = frozenset((*_ID_TYPES, torch.int16, torch.int8, torch.bool))


class Counts(NamedTuple):
    samples: Count = None
    slots: Count = None
    real: Count = None
    supervised: Count = None


class Conventions(NamedTuple):
    """How a model reads its batches."""

    drops_first_label: bool = False  # Its loss shifts the labels, so nothing predicts the first.
    pad_id: int | None = None


class Batch(NamedTuple):
    main_input: torch.Tensor | None
    counts: Counts


def name_arguments(
    names: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """A call's arguments by name. A batch passed whole, as one mapping or tuple, is opened."""
    if not args and len(kwargs) > 1:
        return kwargs
    named = {names[i] if i < len(names) else str(i): value for i, value in enumerate(args)}
    named.update(kwargs)
    first = next(iter(named.values()), None)
    if isinstance(first, Mapping):
        return {**stored.items(first), **named}
    if isinstance(first, (tuple, list)) and first:
        return {"": first[0], **named}
    return named


def _is_native(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.dtype in _NATIVE_TYPES
        and transfer.is_on_host(tensor)
    )


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    return (
        tensor if tensor.dim() == 2 else tensor.reshape(1, 1, *tensor.shape or (1,)).flatten(0, -2)
    )


def _count_other_than(tensor: torch.Tensor, value: int, first_column: int = 0) -> Count:
    rows = _rows(tensor)
    if _is_native(rows):
        return _core.count_other_than(rows, value, first_column)
    return (rows[:, first_column:] != value).sum()


def _real_tokens(mask: Any, shape: Sequence[int], slots: int) -> Count:
    if mask is None:
        return slots
    if isinstance(mask, Mapping):  # One mask for each kind of layer.
        return _real_tokens(next(iter(stored.items(mask).values()), None), shape, slots)
    if not isinstance(mask, torch.Tensor) or mask.shape[-1] < shape[-1]:
        return None
    # A mask that is wider than the input also covers cached or virtual tokens before it.
    earlier = mask.shape[-1] - shape[-1]
    if mask.dim() <= len(shape):
        return _count_other_than(mask, 0, earlier)
    return _count_other_than(_sees_itself(mask[..., earlier:], shape), 0)


def _sees_itself(mask: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """In a mask of who attends to whom, a position is real if it may attend to itself."""
    if mask.dim() == 4:
        mask = mask[:, 0] == 0 if mask.is_floating_point() else mask[:, 0]
    return mask.expand(-1, shape[-1], -1).diagonal(dim1=1, dim2=2).expand(shape[0], -1)


def _mask_of(named: Mapping[str, Any], pad_id: int | None) -> Any:
    """A packed row's padding is the unlabelled run of pad ids that ends it, masked or not."""
    mask, ids, labels, positions = map(
        named.get, ("attention_mask", "input_ids", "labels", "position_ids")
    )
    if not isinstance(positions, torch.Tensor) or ids is None:
        return mask
    if isinstance(mask, torch.Tensor) and mask.dim() == 4 and mask.size(-1) == ids.size(-1):
        mask = _sees_itself(mask, ids.shape)
    if pad_id is None or getattr(labels, "shape", None) != ids.shape:
        return mask
    if mask is None:
        return up_to_last((ids != pad_id) | (labels != _core.IGNORED_LABEL))
    if not isinstance(mask, torch.Tensor) or not mask.shape == positions.shape == ids.shape:
        return mask
    # A mask says that an unlabelled end of text is real, so only its position can overrule that.
    is_used = (ids != pad_id) | (labels != _core.IGNORED_LABEL) | (positions != 0)
    return up_to_last(is_used) & (mask != 0)


def up_to_last(marked: torch.Tensor) -> torch.Tensor:
    """True in each row up to its last marked position."""
    return marked.flip(-1).cummax(-1).values.flip(-1)


def _samples(named: Mapping[str, Any], mask: Any, shape: Sequence[int]) -> Count:
    """Documents where the batch says how they are packed, else rows."""
    positions = named.get("position_ids")
    if not isinstance(positions, torch.Tensor) or positions.shape != shape or len(shape) != 2:
        if isinstance(boundaries := named.get("cu_seq_lens_q"), torch.Tensor):
            return _count_other_than(boundaries.diff(), 0)
        return shape[0] if len(shape) > 1 else 1
    if not isinstance(mask, torch.Tensor) or mask.shape != shape:
        if _is_native(positions):
            return _core.count_documents(positions)[0]
        return (positions.diff() <= 0).sum() + shape[0]
    real = mask != 0
    return ((positions.diff() <= 0) & real[:, 1:] & real[:, :-1]).sum() + shape[0]


def document_pairs(named: Mapping[str, Any], conventions: Conventions) -> Count:
    """The sum of the squared lengths of packed documents. Padding joins the document before it."""
    if isinstance(boundaries := named.get("cu_seq_lens_q"), torch.Tensor):
        return boundaries.diff().long().square().sum()
    positions, ids = named.get("position_ids"), named.get("input_ids")
    shape = ids.shape if isinstance(ids, torch.Tensor) else None
    if isinstance(embedded := named.get("inputs_embeds"), torch.Tensor) and shape is None:
        shape = embedded.shape[:-1]
    if not isinstance(positions, torch.Tensor) or positions.dim() != 2 or positions.shape != shape:
        return _pairs_by_mask(named.get("attention_mask"), shape)
    mask = _mask_of(named, conventions.pad_id)
    is_masked = isinstance(mask, torch.Tensor) and mask.shape == shape
    if not is_masked and _is_native(positions):
        return _core.count_documents(positions)[1]
    starts = positions.diff() <= 0
    if is_masked:
        starts &= (mask[:, 1:] != 0) & (mask[:, :-1] != 0)
    return _pairs_from(starts)


def _pairs_from(starts: torch.Tensor) -> Count:
    """`starts` tells, for each position but a row's first, whether a document begins there."""
    rows, later = starts.shape
    columns = torch.arange(1, later + 1, device=starts.device)
    offsets = columns - (columns * starts).cummax(-1).values
    return 2 * offsets.sum() + rows * (later + 1)


def _pairs_by_mask(mask: Any, shape: Sequence[int] | None) -> Count:
    """In a mask over pairs, a document begins where a position sees itself but not the last."""
    if not isinstance(mask, torch.Tensor) or mask.dim() != 4 or shape is None or len(shape) != 2:
        return None
    if mask.shape[-2:] != (shape[1], shape[1]) or shape[1] < 2 or mask.size(0) not in (1, shape[0]):
        return None
    own, last = (mask[:, 0].diagonal(offset, 1, 2) for offset in (0, -1))
    own = own[:, 1:]
    # A floating mask is added to the scores, so there a lower value hides.
    starts = last < own - 1e3 if mask.is_floating_point() else (own != 0) & (last == 0)
    return _pairs_from(starts.expand(shape[0], -1))


def _supervised(named: Mapping[str, Any], drops_first_label: bool) -> Count:
    if isinstance(shifted := named.get("shift_labels"), torch.Tensor):
        return _count_other_than(shifted, _core.IGNORED_LABEL)
    if isinstance(labels := named.get("labels"), torch.Tensor):
        return _count_other_than(labels, _core.IGNORED_LABEL, int(drops_first_label))
    return None


def _first_tensor(named: Mapping[str, Any]) -> torch.Tensor | None:
    for name, value in named.items():
        is_input = "label" not in name and "mask" not in name
        if is_input and isinstance(value, torch.Tensor) and value.dim() > 0:
            return value
    return None


def read_batch(named: Mapping[str, Any], conventions: Conventions) -> Batch:
    main = named.get("input_ids")
    shape: Sequence[int]
    if isinstance(main, torch.Tensor):
        shape = main.shape
    elif isinstance(main := named.get("inputs_embeds"), torch.Tensor):
        shape = main.shape[:-1]
    elif (main := _first_tensor(named)) is None:
        return Batch(None, Counts())
    elif main.dtype in _ID_TYPES and main.dim() >= 2:
        shape = main.shape
    else:
        # Images or sound. Labels are tokens only if each sample has a sequence of them.
        labels = named.get("labels")
        is_text = (
            isinstance(labels, torch.Tensor) and labels.dim() == 2 and labels.dtype in _ID_TYPES
        )
        return Batch(
            main, Counts(main.size(0), supervised=_supervised(named, False) if is_text else None)
        )

    if main.is_nested:
        tokens = main.values().size(0)
        return Batch(None, Counts(main.size(0), tokens, tokens))
    slots, mask = math.prod(shape), _mask_of(named, conventions.pad_id)
    return Batch(
        main,
        Counts(
            _samples(named, mask, shape),
            slots,
            _real_tokens(mask, shape, slots),
            _supervised(named, conventions.drops_first_label),
        ),
    )
