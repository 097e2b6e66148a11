"""Decides when a step is scanned by module, and passes the watcher's events to that scan."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from stepscope._guard import guarded
from stepscope._torch import compat
from stepscope._torch.module_scan import ModuleScan

if TYPE_CHECKING:
    from collections.abc import Callable

    from torch.nn import Module

    from stepscope._core import Recorder


class Scans:
    def __init__(
        self,
        recorder: Recorder,
        models: Callable[[], list[Module]],
        optimizers: Callable[[], list[Any]],
    ) -> None:
        self.recorder = recorder
        self._models, self._optimizers = models, optimizers
        self._compiled_before = compat.compiled_frames()
        self.open: ModuleScan | None = None

    def _is_compiled(self, called: Module) -> bool:
        return (
            compat.compiled_frames() != self._compiled_before
            or compat.is_compiled(called)
            or any(compat.is_compiled_function(module.forward) for module in called.modules())
        )

    @guarded("memory.modules")
    def forward_begin(self, called: Module) -> None:
        """For a training pass of a scanned step."""
        if self.open is not None and self.open.step != self.recorder.last_step + 1:
            self.finish()
        if self.open is None:
            if self._is_compiled(called):
                self.recorder.gap(
                    "memory.modules",
                    "following modules would make torch.compile compile again; run a few steps "
                    "uncompiled to see time and memory by module",
                )
                return
            self.open = ModuleScan(self.recorder, self._models())
        self.open.forward_begin(called)

    def optimizer_begin(self) -> None:
        """Gradients may be gone by the end of the step, and optimizer state is not there yet."""
        if self.open is not None:
            self.open.assign_weights(self._models(), self._optimizers())
            self.open.pause()

    def finish(self) -> None:
        scan, self.open = self.open, None
        if scan is not None:
            scan.assign_weights(self._models(), self._optimizers())
            scan.finish()
