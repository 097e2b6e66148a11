"""For `stepscope run`: refuses a wrong `STEPSCOPE_<NAME>` before the command starts."""

from __future__ import annotations

from collections.abc import Sequence

from stepscope._options import resolve_options


def main(words: Sequence[str]) -> int:
    resolve_options({})
    return 0
