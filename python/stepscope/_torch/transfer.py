"""Brings a small tensor from a device to the host without waiting for the device."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from stepscope._torch import compat

if TYPE_CHECKING:
    from stepscope._deferred import Transfer


def is_on_host(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu


class _Copy:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._host = tensor.to("cpu", non_blocking=True)
        self._done = torch.Event(device=tensor.device)
        self._done.record(torch.get_device_module(tensor.device).current_stream(tensor.device))

    def is_ready(self) -> bool:
        return self._done.query()

    def result(self) -> Any:
        if not self.is_ready():
            self._done.synchronize()
        return self._host.tolist()


def to_host(tensor: torch.Tensor) -> Transfer:
    """Starts the copy. Of a distributed tensor it takes this rank's part, with no collective."""
    return _Copy(next(compat.dense_parts(tensor.detach())))
