"""Holds values that are on their way from a device, so that nothing has to wait for one."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from collections.abc import Callable

    from stepscope._core import Recorder

_MOST_IN_FLIGHT = 2048


class Transfer(Protocol):
    def is_ready(self) -> bool: ...

    def result(self) -> Any:
        """The value. It waits if the value is not ready."""


class Deferred:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.waiting: deque[tuple[Transfer, Callable[[Any], object]]] = deque()

    def add(self, transfer: Transfer, deliver: Callable[[Any], object]) -> None:
        if len(self.waiting) < _MOST_IN_FLIGHT:
            self.waiting.append((transfer, deliver))
        else:
            self._recorder.fault(
                "device values", f"over {_MOST_IN_FLIGHT} were waiting, and later ones were dropped"
            )
        self.deliver_ready()

    def deliver_ready(self, *, wait: bool = False) -> None:
        """Delivers in the order of `add`."""
        while self.waiting and (wait or self.waiting[0][0].is_ready()):
            transfer, deliver = self.waiting.popleft()
            deliver(transfer.result())
