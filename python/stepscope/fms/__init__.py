"""stepscope as a tracker of fms-hf-tuning, selected with `--trackers stepscope`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from stepscope._config import plain_config
from stepscope._extras import needs

if TYPE_CHECKING:
    from stepscope._recording import RecordingRun

with needs("fms"):
    from tuning.trackers import tracker_factory
    from tuning.trackers.tracker import Tracker

    from stepscope.hf import Scanner

__all__ = ["StepscopeTracker", "register"]

_NAME = "stepscope"
_TIMING_FILE = "training_timing.jsonl"


class _Callback(Scanner):
    """Puts its files into the output directory, which the tracker is never told."""

    def __init__(self, scanner_file: str) -> None:
        super().__init__()
        self._scanner_file = scanner_file
        self._waiting: dict[str, Any] = {}

    def keep(self, name: str, params: Any) -> None:
        self._config[name] = plain_config(params)

    def track(self, metrics: dict[str, Any]) -> None:
        if self._run is None:
            self._waiting.update(metrics)
        else:
            self._run.log(metrics)

    def _prepare(self, args: Any) -> None:
        self.output_fmt = Path(args.output_dir, self._scanner_file)
        timing_log = self._options.timing_log or self.output_fmt.with_name(_TIMING_FILE)
        self._options = self._options._replace(timing_log=str(Path(timing_log).absolute()))

    def _joined(self, run: RecordingRun) -> None:
        super()._joined(run)
        run.log(self._waiting)
        self._waiting = {}


class StepscopeTracker(Tracker):  # type: ignore[misc]
    """Records the run, and writes scanner_output.json and training_timing.jsonl."""

    def __init__(self, tracker_config: Any) -> None:
        super().__init__(name=_NAME, tracker_config=tracker_config)
        self._callback = _Callback(tracker_config.scanner_output_filename)

    def get_hf_callback(self) -> Any:
        return self._callback

    def track(self, metrics: dict[str, Any], stage: str = "additional_metrics") -> None:
        """Logs each metric as `<stage>/<name>`."""
        self._callback.track({stage: metrics})

    def set_params(self, params: dict[str, Any] | None, name: str = "extra_params") -> None:
        """Keeps `params` in the run's config under `name`. Call it before training begins."""
        if params is not None:
            self._callback.keep(name, params)


def register() -> None:
    """Adds the name `stepscope` to the trackers that this process's `train` can be asked for."""
    # The factory loads its own trackers only while it has none.
    if not tracker_factory.REGISTERED_TRACKERS:
        tracker_factory._register_trackers()
    tracker_factory.REGISTERED_TRACKERS[_NAME] = StepscopeTracker
