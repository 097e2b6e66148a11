from __future__ import annotations

from typing import TYPE_CHECKING, Any

from stepscope._config import plain_config
from stepscope._options import launch_directory
from stepscope._torch.finder import ModelFinder
from stepscope.torchtune._recipe import RecipeAdapter

if TYPE_CHECKING:
    import os
    from collections.abc import Mapping


class MetricLogger(RecipeAdapter):
    """A recipe's `metric_logger._component_`. It keeps what is logged, and measures the steps.

    It records into `<log_dir>/_stepscope`. The options are `stepscope.start`'s.
    """

    def __init__(self, log_dir: str | os.PathLike[str] = ".", **options: Any) -> None:
        # Only rank 0 has a logger. Under `stepscope run` it must record where the others do.
        super().__init__(launch_directory(), **options)
        self._output_directory = log_dir
        # The run starts with training: only then does a resumed recipe know its step.
        self._finder = None if self._disabled else ModelFinder(self._attach)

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
