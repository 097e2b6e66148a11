"""For `stepscope run`: refuses a wrong `STEPSCOPE_<NAME>` before the command starts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from stepscope._options import resolve_options

if TYPE_CHECKING:
    from collections.abc import Sequence


def main(words: Sequence[str]) -> int:
    resolve_options({})
    return 0
