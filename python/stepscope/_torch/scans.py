"""Decides when a step is scanned by module, and passes the watcher's events to that scan."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any

from stepscope._torch import compat, stored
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
        self._scan: ModuleScan | None = None

    @property
    def _open(self) -> ModuleScan | None:
        return None if self._scan is None or self._scan.is_over else self._scan

    def _is_compiled(self, called: Module) -> bool:
        forwards = (
            inspect.getattr_static(module, "forward", None) for module in stored.modules(called)
        )
        return (
            compat.compiled_frames() != self._compiled_before
            or compat.is_compiled(called)
            or any(map(compat.is_compiled_function, forwards))
        )

    def forward_begin(self, called: Module) -> bool:
        """For a training pass of a scanned step. False if it is not followed."""
        if self._scan is not None and self._scan.step != self.recorder.last_step + 1:
            self.finish()
            self._scan = None
        if self._scan is None:
            if self._is_compiled(called):
                self.recorder.gap(
                    "memory.modules",
                    "following modules would make torch.compile compile again; run a few steps "
                    "uncompiled to see time and memory by module",
                )
                return False
            self._scan = ModuleScan(self.recorder, self._models())
        if scan := self._open:
            scan.forward_begin(called)
        return self._open is not None

    def forward_end(self) -> None:
        if scan := self._open:
            scan.forward_end()

    def backward_begin(self, losses: Any) -> None:
        if scan := self._open:
            scan.backward_begin(losses)

    def pause(self) -> None:
        if scan := self._open:
            scan.pause()

    def optimizer_begin(self) -> None:
        """Gradients may be gone by the end of the step, and optimizer state is not there yet."""
        if scan := self._open:
            scan.assign_weights(self._models(), self._optimizers())
            scan.pause()

    def finish(self) -> None:
        if scan := self._open:
            scan.assign_weights(self._models(), self._optimizers())
            scan.finish()

    def abandon(self) -> None:
        """The rest of this step is not scanned either."""
        if self._scan is not None:
            self._scan.abandon()
