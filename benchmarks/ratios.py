"""Prints a ratio with its spread, beside the bound that it is to keep."""

from __future__ import annotations

import statistics
from collections.abc import Iterable


def verdict(value: float, *, at_least: float | None = None, at_most: float | None = None) -> str:
    if at_least is not None:
        return f"target {at_least:g} or more: {'met' if value >= at_least else 'MISSED'}"
    if at_most is not None:
        return f"target {at_most:g} or less: {'met' if value <= at_most else 'MISSED'}"
    return ""


def show_ratio(name: str, ratios: Iterable[float], **bound: float) -> None:
    """The median round's, and the range of all rounds."""
    ordered = sorted(ratios)
    median = statistics.median(ordered)
    low, middle, high = (f"{float(f'{r:.3g}'):g}" for r in (ordered[0], median, ordered[-1]))
    show(name, f"{middle} ({low} to {high})", verdict(median, **bound))


def show(name: str, figure: str, note: str = "") -> None:
    print(f"  {name:<46} {figure:<34} {note}".rstrip(), flush=True)
