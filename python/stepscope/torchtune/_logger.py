from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from stepscope import _core
from stepscope._config import plain_config
from stepscope._options import is_disabled, launch_directory, resolve_options
from stepscope._recording import RecordingRun
from stepscope._torch.finder import ModelFinder
from stepscope.torchtune._recipe import start_for_recipe

if TYPE_CHECKING:
    import os
    from collections.abc import Mapping


class MetricLogger:
    """A recipe's `metric_logger._component_`. It keeps what is logged, and measures the steps.

    It records into `<log_dir>/_stepscope`. The options are `stepscope.start`'s.
    """

    def __init__(self, log_dir: str | os.PathLike[str] = ".", **options: Any) -> None:
        self._options = resolve_options(options)
        # Only rank 0 has a logger. Under `stepscope run` it must record where the others do.
        self._directory = launch_directory() or Path(log_dir) / _core.FRAMEWORK_FOLDER
        self._config: dict[str, Any] = {}
        self._run: RecordingRun | None = None
        # The run starts with training: only then does a resumed recipe know its step.
        self._finder = None if is_disabled() else ModelFinder(self._start_training)

    def _start_training(self, model: Any, optimizer: Any) -> None:
        if self._run is None:
            self._run = start_for_recipe(
                self._directory, self._options, self._config, model, optimizer
            )
        else:
            self._run.watch(model, optimizer)

    def _open_run(self) -> RecordingRun | None:
        if self._run is None and self._finder is not None:
            self._run = RecordingRun(self._directory, self._options, config=self._config)
        return self._run

    def log_config(self, config: Any) -> None:
        """Keeps the resolved configuration. Call it before the first step or value."""
        self._config = plain_config(config)

    def log(self, name: str, data: Any, step: int) -> None:
        self.log_dict({name: data}, step)

    def log_dict(self, payload: Mapping[str, Any], step: int) -> None:
        if (run := self._open_run()) is not None:
            run.log(payload, step)

    def close(self) -> None:
        run = self._open_run()
        if self._finder is not None:
            self._finder.close()
        if run is not None:
            run.close()
