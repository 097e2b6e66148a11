"""TensorBoard's event files. The core encodes them, so no package is needed."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from stepscope import _core
from stepscope.trackers._file import ResumableFile
from stepscope.trackers._fitting import last_step
from stepscope.trackers._interface import Source, Tracker


class TensorBoard(Tracker):
    def __init__(self, source: Source, dir: str | None = None) -> None:
        super().__init__(source)
        log_directory = Path(dir or source.directory / "tensorboard")
        path = log_directory / _core.tensorboard_file(source.directory, source.rank)
        self._file = ResumableFile(path, source.state)
        if self._file.is_empty:
            self._file.append(
                _core.tensorboard_opening(source.started_s, json.dumps(source.config))
            )

    def send(self, rows: Sequence[_core.Row]) -> None:
        self._file.append(_core.tensorboard_scalars(rows))

    def finish(self, summary: Mapping[str, Any]) -> None:
        self._file.append(
            _core.tensorboard_closing(
                time.time(), last_step(summary), summary["status"], json.dumps(summary)
            )
        )


TRACKER = TensorBoard
