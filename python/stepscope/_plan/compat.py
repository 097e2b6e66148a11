"""Every private torch or transformers name that `plan` uses. tests/python/test_plan.py compares
its predictions with real runs, and so fails when one moves."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from transformers import masking_utils

from stepscope._patches import Patches

__all__ = ["FakeTensorMode"]

# It logs a traceback for an error that it then raises.
logging.getLogger("torch._subclasses.fake_tensor").setLevel(logging.CRITICAL)


def dtype_option(dtype: torch.dtype) -> dict[str, torch.dtype]:
    return {"torch_dtype" if transformers.__version__.startswith("4.") else "dtype": dtype}


def enable_checkpointing(model: Any) -> None:
    newer = getattr(model, "activation_checkpointing_enable", None)
    (newer or model.gradient_checkpointing_enable)({"use_reentrant": False})


def transformer_layers(model: Any) -> list[torch.nn.Module]:
    """The modules that the Trainer would have FSDP wrap; else the members of its module lists."""
    names = getattr(model, "_no_split_modules", None) or ()
    named = [module for module in model.modules() if type(module).__name__ in names]
    lists = (module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    return named or [layer for layers in lists for layer in layers]


@contextlib.contextmanager
def unpacked_batches() -> Iterator[None]:
    """transformers cannot see that a fake row holds one sequence, and would build a full mask."""
    patches = Patches()
    if hasattr(masking_utils, "find_packed_sequence_indices"):
        patches.wrap(masking_utils, "find_packed_sequence_indices", lambda _: lambda *_: None)
    try:
        yield
    finally:
        patches.remove()
