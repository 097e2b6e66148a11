"""The last fallback for memory: sees the storages that torch's operators return."""

from __future__ import annotations

import functools
import threading
import weakref
from typing import TYPE_CHECKING, Any

import torch

from stepscope._guard import guarded
from stepscope._torch import compat, hooks

if TYPE_CHECKING:
    from stepscope._core import Recorder


def _storages(values: Any) -> dict[int, torch.UntypedStorage]:
    tensors = (leaf for leaf in compat.tree_leaves(values) if isinstance(leaf, torch.Tensor))
    parts = (part for tensor in tensors for part in compat.dense_parts(tensor) if part.is_cpu)
    storages = (part.untyped_storage() for part in parts)
    return {storage.data_ptr(): storage for storage in storages if storage.nbytes()}


class DispatchTap(compat.TorchDispatchMode):
    """Active from `start` until `close`. It slows a step by about a fifth."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.recorder, self._thread = recorder, threading.get_ident()
        self._live: dict[int, weakref.ref[torch.UntypedStorage]] = {}

    def start(self) -> None:
        self.__enter__()  # type: ignore[no-untyped-call]

    def close(self) -> None:
        hooks.leave_mode(functools.partial(compat.exit_dispatch_mode, self), self._thread)
        self._live.clear()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._see(result, (args, kwargs))
        return result

    @guarded("memory")
    def _see(self, result: Any, inputs: Any) -> None:
        report = (
            self.recorder.allocated_with_grad
            if torch.is_grad_enabled()
            else self.recorder.allocated
        )
        older = _storages(inputs)
        for address, storage in _storages(result).items():
            known = self._live.get(address)
            if address not in older and (known is None or known() is None):
                report(address, storage.nbytes())
                self.follow(storage)

    def follow(self, storage: torch.UntypedStorage) -> None:
        """Reports when a storage is freed."""
        address = storage.data_ptr()
        # No Python may run in the callback: it would swallow a signal handler's exception.
        self._live[address] = weakref.ref(storage, functools.partial(self.recorder.freed, address))
