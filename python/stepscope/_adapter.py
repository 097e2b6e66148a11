"""What the callbacks of all frameworks share: their options, and a run for each training."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from stepscope._config import plain_config
from stepscope._options import is_disabled, resolve_options
from stepscope._recording import RecordingRun
from stepscope._run import Run

if TYPE_CHECKING:
    from collections.abc import Sequence
    from pathlib import Path

_NOT_ENDED = "the Trainer stopped without ending its training"


class Adapter:
    def __init__(
        self, directory: str | os.PathLike[str] | None = None, *, config: Any = None, **options: Any
    ) -> None:
        self._options = resolve_options(options)
        self._directory = None if directory is None else os.fspath(directory)
        self._config = plain_config(config)
        self._disabled = is_disabled()
        self._run: RecordingRun | None = None

    @property
    def run(self) -> Run:
        """The current or last run, for your own `log` and `phase`. A no-op before training."""
        return self._run or Run()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_run": None}

    def _start(
        self,
        default_directory: Path,
        framework_config: dict[str, Any],
        others: Sequence[Adapter] = (),
        **joining: Any,
    ) -> RecordingRun | None:
        """Starts a run. `others` share it, and add their scanned steps, timing log and config."""
        if self._disabled:
            return None
        self._end(RuntimeError(_NOT_ENDED))
        options, config = self._options, framework_config | self._config
        for other in others:
            config = other._config | config
            options = options._replace(
                scan_step=options.scan_step + other._options.scan_step,
                timing_log=options.timing_log or other._options.timing_log,
            )
        run = RecordingRun(self._directory or default_directory, options, config=config, **joining)
        run.error_if_left_open = RuntimeError(_NOT_ENDED)
        for adapter in (self, *others):
            adapter._run = run
        return run

    def _end(self, error: BaseException | None) -> None:
        if self._run is not None:
            self._run.end(error)
