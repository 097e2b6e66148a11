"""Times what stops a training thread without being its own work: collections and compiles."""

from __future__ import annotations

import gc
import time
from typing import TYPE_CHECKING, Any

from stepscope._guard import guarded
from stepscope._torch import compat

if TYPE_CHECKING:
    from stepscope._core import Recorder

_LONGEST_REASON = 300


class Pauses:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._on_collection = recorder.time_collections()
        self._compile_began: float | None = None

    def _hooks(self) -> list[tuple[list[Any], Any]]:
        """Each list of callbacks, and ours for it."""
        ours = (self._on_collection, self._begin_compile, self._end_compile)
        return list(zip([gc.callbacks, *compat.compile_callbacks()], ours, strict=False))

    @guarded("compiles")
    def follow(self) -> None:
        """Called at each walk: the compiler may be imported late, and its reset drops callbacks."""
        for callbacks, ours in self._hooks():
            if ours not in callbacks:
                callbacks.append(ours)

    @guarded("compiles")
    def _begin_compile(self, *_: object) -> None:
        if self._compile_began is None and compat.works_for_training(self.recorder):
            self._compile_began = time.perf_counter()
            self.recorder.begin_compile()

    @guarded("compiles")
    def _end_compile(self, *_: object) -> None:
        if (began := self._compile_began) is not None:
            self._compile_began = None
            reason = compat.recompile_reason()[:_LONGEST_REASON]
            self.recorder.end_compile(time.perf_counter() - began, reason)

    def close(self) -> None:
        for callbacks, ours in self._hooks():
            if ours in callbacks:
                callbacks.remove(ours)
