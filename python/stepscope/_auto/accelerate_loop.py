"""Sees the saves and the resume of a plain loop that uses accelerate."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from stepscope._guard import guarded

if TYPE_CHECKING:
    from collections.abc import Callable

    from stepscope._patches import Patches
    from stepscope._recording import RecordingRun


class AccelerateLoop:
    def __init__(self, run: Callable[[], RecordingRun | None]) -> None:
        self._run = run
        self.resumed_from: int | None = None

    def wrap(self, patches: Patches, module: Any) -> None:
        for name in ("save_state", "save_model"):
            patches.wrap(module.Accelerator, name, self._as_checkpoint)
        patches.wrap(module.Accelerator, "load_state", self._as_resume)

    def _as_checkpoint(self, original: Any) -> Any:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            run = self._run()
            return (original if run is None else run.in_phase("checkpoint")(original))(
                *args, **kwargs
            )

        return wrapper

    def _as_resume(self, original: Any) -> Any:
        def wrapper(accelerator: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = original(accelerator, *args, **kwargs)
            self._read_step(accelerator)
            return result

        return wrapper

    @guarded("attaching")
    def _read_step(self, accelerator: Any) -> None:
        """accelerate saves no step number, but Adam and its kin count their own."""
        states = (
            state for optimizer in accelerator._optimizers for state in optimizer.state.values()
        )
        self.resumed_from = next((int(state["step"]) for state in states if "step" in state), None)
