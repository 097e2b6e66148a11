"""Turns the objects that people keep settings in into JSON. The core removes the secrets."""

from __future__ import annotations

import enum
import json
import math
import os
import sys
from collections.abc import Mapping, Sequence
from collections.abc import Set as AbstractSet
from typing import Any

from stepscope._interrupts import raise_if_users

# One level past the core's limit, so that the core refuses it, in its own words.
_TOO_DEEP = 65
_LONGEST_ARRAY = 1000
_MOST_BYTES = 4 * 2**20


class _TooLargeError(ValueError):
    pass


class _Budget:
    """Stops the walk at the core's limit: a few lists that share items can unfold to gigabytes."""

    def __init__(self) -> None:
        self._bytes = 0

    def spend(self, leaf: Any) -> Any:
        self._bytes += 2 + (len(leaf) if isinstance(leaf, str) else 0)
        if self._bytes > _MOST_BYTES:
            raise _TooLargeError("config is over 4 MiB as JSON; keep data out of it")
        return leaf


def clean_text(text: str) -> str:
    """Text that can be UTF-8. A file name from a foreign locale holds surrogates, which cannot."""
    return text.encode(errors="backslashreplace").decode()


def _settings_of(value: Any) -> Any:
    """The mapping or list that a configuration object stands for, or the object itself."""
    if type(value) in (str, int, float, list):
        return value
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is not None and omegaconf.OmegaConf.is_config(value):
        try:
            return omegaconf.OmegaConf.to_container(value, resolve=True)
        except omegaconf.errors.OmegaConfBaseException:
            return omegaconf.OmegaConf.to_container(value, resolve=False)
    if isinstance(value, (type, Mapping)):
        return value
    for method in ("to_dict", "model_dump", "_asdict"):
        if callable(getattr(type(value), method, None)):
            return getattr(value, method)()
    if hasattr(value, "__dataclass_fields__"):
        return {name: getattr(value, name, None) for name in value.__dataclass_fields__}
    if any(kind.__name__.endswith("Namespace") for kind in type(value).__mro__):
        return vars(value)
    if hasattr(value, "tolist") and math.prod(getattr(value, "shape", ())) <= _LONGEST_ARRAY:
        return value.tolist()
    return value


def _leaf(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return _leaf(value.value)
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    # The core would round a longer integer, or refuse it.
    if value is None or (isinstance(value, int) and -(2**63) <= value < 2**64):
        return value
    return clean_text(os.fsdecode(value) if isinstance(value, os.PathLike) else str(value))


def _plain(value: Any, parents: tuple[int, ...], budget: _Budget) -> Any:
    if id(value) in parents:
        return budget.spend("[circular]")
    if len(parents) == _TOO_DEEP:
        return budget.spend(None)
    parents = (*parents, id(value))
    try:
        value = _settings_of(value)
        if isinstance(value, Mapping):
            budget.spend(None)
            return {
                budget.spend(str(_leaf(key))): _plain(item, parents, budget)
                for key, item in value.items()
            }
        if isinstance(value, AbstractSet):
            value = sorted(value, key=str)
        if isinstance(value, Sequence) and not isinstance(value, (str, bytes, range)):
            budget.spend(None)
            return [_plain(item, parents, budget) for item in value]
        return budget.spend(_leaf(value))
    except _TooLargeError:
        raise
    except Exception as error:  # A setting whose own code fails is not worth the run.
        raise_if_users(error)
        return budget.spend(f"<{type(value).__name__}>")


def plain_config(config: Any) -> dict[str, Any]:
    """`config` as a dict of JSON values. What has no JSON form is kept as its text."""
    if config is None:
        return {}
    plain = _plain(config, (), _Budget())
    if isinstance(plain, str) and getattr(config, "__dict__", None):
        public = {k: v for k, v in vars(config).items() if not k.startswith("_")}
        plain = _plain(public, (), _Budget())
    if not isinstance(plain, dict):
        raise ValueError(
            f"config cannot be a {type(config).__name__}; give a mapping, dataclass or namespace"
        )
    return plain


def config_json(config: Any) -> str:
    return json.dumps(plain_config(config), ensure_ascii=False)
