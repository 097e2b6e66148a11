"""Finds the model that a Trainer starts from."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from huggingface_hub import constants

_HUB_NAME = re.compile(r"[\w.-]+(/[\w.-]+)?")


def base_model(model: Any) -> str | None:
    """The folder or Hub name that a model was loaded from. None for one built from a config."""
    config = getattr(model, "config", None)
    name = str(getattr(config, "name_or_path", None) or "")
    if name and Path(name).exists():
        return name
    if not _HUB_NAME.fullmatch(name):
        return None
    snapshots = Path(constants.HF_HUB_CACHE, "models--" + name.replace("/", "--"), "snapshots")
    cached = [path.name for path in snapshots.glob("*")]
    # transformers 5 keeps no revision. The cache tells which it was only if it holds just one.
    revision = getattr(config, "_commit_hash", None) or (cached[0] if len(cached) == 1 else None)
    if revision in cached:
        return str(snapshots / revision)
    return f"hf://{name}" + (f"@{revision}" if revision else "")
