"""Follows the accelerator that a model trains on."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from stepscope._core import Recorder


class DeviceWatch:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.is_on = False

    def follow(self, models: list[torch.nn.Module]) -> None:
        """Called at each walk of the models, before memory is seeded."""

    def after_step(self) -> None:
        """Called only while `is_on`."""

    def close(self, *, finished: bool) -> None:
        """Called before the last walk. After a failure the device may never answer."""
