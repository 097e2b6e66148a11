"""Keeps what a Trainer logs, also after training has ended the run."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from transformers import TrainerCallback

if TYPE_CHECKING:
    from stepscope._recording import RecordingRun


class LoggedValues(TrainerCallback):  # type: ignore[misc]
    """Each training has a `state` of its own, so another's values never reach this run."""

    def __init__(self, run: RecordingRun | None = None, state: Any = None) -> None:
        self._run, self._state = run, state

    def __reduce__(self) -> tuple[Any, ...]:
        return LoggedValues, ()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if self._run is not None and (self._run.recorder.active or state is self._state):
            self._run.log_for_framework(logs, state.global_step)

    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any, **_: Any) -> None:
        self.on_log(args, state, control, metrics)
