"""Marks where the training stream waits for collectives, for the device clock to time.

It waits inside a blocking collective, in `Work.wait`, where FSDP makes it wait for another stream,
and after the last of DDP's buckets.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_compiling

from stepscope._core import Recorder
from stepscope._guard import guarded
from stepscope._patches import Patches
from stepscope._torch import compat

if TYPE_CHECKING:
    from collections.abc import Callable

    from stepscope._torch.device import Events

_FIGURE = "time.exposed_communication_s"
Collective = Recorder.Collective


class Exposure:
    def __init__(self, recorder: Recorder, events: Events, *, is_sharded: bool) -> None:
        self.recorder = recorder
        self._events = events
        self._patches = Patches()
        self._is_waiting = False
        recorder.time_collectives()
        self._patches.wrap(compat.work_type(), "wait", self._timed)
        ddp = torch.nn.parallel.DistributedDataParallel
        self._patches.wrap(ddp, compat.DDP_BROADCAST, self._timed)
        if is_sharded:
            self._patches.wrap(torch.cuda.Stream, "wait_event", self._timed_on_own_stream)

    @guarded(_FIGURE)
    def _mark(self, collective: Collective, stream: Any = None) -> bool:
        """False for work on another stream, which holds nothing up by itself."""
        if not compat.works_for_training(self.recorder) or not self._events.is_on(stream):
            return False
        self.recorder.mark_collective(collective)
        return True

    def _call(self, stream: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_waiting or not self._mark(Collective.awaited, stream):
            return function(*args, **kwargs)
        try:
            self._is_waiting = True
            return function(*args, **kwargs)
        finally:
            self._is_waiting = False
            self._mark(Collective.none)

    def launch(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """For a collective. Only a blocking one puts anything in the training stream."""
        return self._call(None, function, *args, **kwargs)

    def launched_bucket(self) -> None:
        self._mark(Collective.launched)

    def _timed(self, original: Any, *, is_of_stream: bool = False) -> Any:
        def wrapper(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(owner, *args, **kwargs)
            return self._call(owner if is_of_stream else None, original, owner, *args, **kwargs)

        compat.never_compile(wrapper.__code__, callees_too=False)
        return wrapper

    def _timed_on_own_stream(self, original: Any) -> Any:
        return self._timed(original, is_of_stream=True)

    def close(self) -> None:
        self._patches.remove()
