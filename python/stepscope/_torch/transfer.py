"""Brings a small tensor from a device to the host without waiting for the device."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from stepscope._torch import compat
from stepscope._torch.accelerator import Accelerator

if TYPE_CHECKING:
    import torch

    from stepscope._deferred import Transfer


def is_on_host(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu


class _Copy:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._accelerator = accelerator = Accelerator(tensor.device)
        # Each replay of the graph would copy again, into host memory that has long been freed.
        if accelerator.is_capturing():
            raise RuntimeError("a device's value cannot be read while a graph is captured")
        if not hasattr(accelerator.module, "Event"):
            raise RuntimeError(f"a value on {tensor.device.type} cannot be read without waiting")
        self._host = tensor.to("cpu", non_blocking=True)
        self._done = accelerator.mark(accelerator.module.Event())

    def is_ready(self) -> bool:
        return not self._accelerator.is_capturing() and bool(self._done.query())

    def result(self) -> Any:
        if not self._done.query():
            self._done.synchronize()
        return self._host.tolist()


def to_host(tensor: torch.Tensor) -> Transfer:
    """Starts the copy. Of a distributed tensor it takes this rank's part, with no collective."""
    return _Copy(next(compat.dense_parts(tensor.detach())))
