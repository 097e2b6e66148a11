"""Reads from a model's configuration which positions its attention can reach."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from stepscope._torch import models, stored

if TYPE_CHECKING:
    from torch.nn import Module

UNCHANGED = (0.0, 0.0, 0.0)
_WINDOWS = {
    "sliding_attention": "sliding_window",
    "chunked_attention": "attention_chunk_size",
    "local": "window_size",
}


def _window_of(settings: dict[str, Any]) -> tuple[float, float]:
    """Its width, and the share of the attention layers that have it."""
    kinds = settings.get("layer_types") or settings.get("attention_layers") or ["sliding_attention"]
    kinds = [kind for kind in kinds if kind in (*_WINDOWS, "full_attention", "global")]
    for kind, setting in _WINDOWS.items():
        width = settings.get(setting)
        is_on = type(width) is int and width > 0 and settings.get("use_sliding_window") is not False
        if is_on and kind in kinds:
            return float(settings[setting]), kinds.count(kind) / len(kinds)
    return 0.0, 0.0


def positions_of(model: Module) -> tuple[float, float, float]:
    """The positions that it adds to each row, its window, and the share of layers with that."""
    settings = getattr(stored.attribute(models.layers_of(model)[-1], "config"), "__dict__", {})
    settings = getattr(settings.get("text_config"), "__dict__", settings)
    return models.virtual_tokens(model), *_window_of(settings)
