"""Reads a run back."""

from __future__ import annotations

import json
import os
from typing import TYPE_CHECKING, Any

from stepscope import _core
from stepscope._config import clean_text

if TYPE_CHECKING:
    from array import array
    from pathlib import Path


class RecordedRun:
    """A live, finished or killed run. Each call reads its files as they stand then."""

    def __init__(self, directory: str | os.PathLike[str], *others: str | os.PathLike[str]) -> None:
        self._native = _core.RecordedRun([os.fspath(part) for part in (directory, *others)])

    @property
    def directory(self) -> Path:
        """The run's own directory; of several, the one with the lowest rank."""
        return self._native.directory

    def summary(self) -> dict[str, Any]:
        """What `stepscope show --json` prints. docs/metrics.md defines the keys."""
        summary: dict[str, Any] = json.loads(self._native.summary_json())
        return summary

    def series(self, name: str, rank: int = 0) -> tuple[array[int], array[float]]:
        """The steps and values of every point logged under `name`, in recorded order.

        `numpy.asarray` views both without a copy. Steps redone after a resume appear twice.
        """
        return self._native.series(clean_text(name), rank)

    def series_names(self, rank: int = 0) -> list[str]:
        """The logged names, in order of first use."""
        return self._native.series_names(rank)

    def __str__(self) -> str:
        """What `stepscope show` prints."""
        return self._native.summary_text(-1)

    def _repr_html_(self) -> str:
        """A notebook shows the report, in a frame that keeps the two pages' styles apart."""
        import html

        page = html.escape(self._native.report_html())
        style = "width:100%;height:800px;border:0"
        return f'<iframe sandbox title="stepscope report" style="{style}" srcdoc="{page}"></iframe>'

    def __repr__(self) -> str:
        return f"stepscope.load({', '.join(repr(str(part)) for part in self._native.directories)})"


def load(directory: str | os.PathLike[str], *others: str | os.PathLike[str]) -> RecordedRun:
    """Opens a run's own directory, or the newest run in a directory or a Trainer's `output_dir`.

    `others` are the directories of its other nodes, if they shared no filesystem.
    Raises ValueError if there is none, or if it was written in a newer format.
    """
    return RecordedRun(directory, *others)
