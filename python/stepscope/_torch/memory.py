"""Connects the memory ledger to torch: picks a tap, and names the blocks that the model owns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch

from stepscope._core import Recorder, TensorReader
from stepscope._torch import compat
from stepscope._torch.dispatch_tap import DispatchTap

if TYPE_CHECKING:
    from torch.nn import Module

    from stepscope._torch.device import DeviceWatch

Category = Recorder.Category

# Best first. Without either, only scanned steps are measured, through a dispatch mode.
NATIVE_TAPS = ("allocator", "libc")

# Walking the model catches what the ledger cannot infer, such as state loaded mid-run.
_SEED_EVERY_STEPS = 256
# The ledger tells late that parameters were replaced, so a loop that does so keeps being walked.
_SEED_STEPS_AFTER_REPLACEMENT = 64


def tensors_in(state: Any) -> Iterator[torch.Tensor]:
    if isinstance(state, torch.Tensor):
        yield state
    elif isinstance(state, (Mapping, list, tuple)):
        for item in state.values() if isinstance(state, Mapping) else state:
            yield from tensors_in(item)


def host_storages(tensors: Iterable[torch.Tensor]) -> Iterator[torch.UntypedStorage]:
    for tensor in tensors:
        for part in compat.dense_parts(tensor):
            if part.is_cpu and (storage := part.untyped_storage()).nbytes():
                yield storage


def _training_device(parameters: list[torch.Tensor]) -> torch.device:
    devices = (parameter.device for parameter in parameters)
    return next((d for d in devices if d.type not in ("cpu", "meta")), torch.device("cpu"))


class MemoryWatch:
    def __init__(self, recorder: Recorder, device: DeviceWatch) -> None:
        self._device = device
        self._recorder = recorder
        self._method = next(filter(self._attach, NATIVE_TAPS), "dispatch")
        self._reader = TensorReader(recorder, torch.Tensor)
        self._dispatch: DispatchTap | None = None
        self._noted: tuple[str, str] | None = None
        self._parameters_freed = 0
        self._seed_until_step = recorder.last_step + 1
        self.is_untapped = self._method == "dispatch"
        if self.is_untapped:
            recorder.pause_ledger()

    def _attach(self, method: str) -> bool:
        if self._recorder.attach_tap(method):
            before = self._recorder.memory_events()
            torch.UntypedStorage(64, device="cpu")  # type: ignore[no-untyped-call]
            if self._recorder.memory_events() >= before + 2:
                return True
        self._recorder.detach_tap()
        return False

    @property
    def is_measuring(self) -> bool:
        return self._method in NATIVE_TAPS or self._dispatch is not None

    def seed(self, models: list[Module], optimizers: list[Any]) -> None:
        """Names every block that the models and optimizers own, those older than the tap too."""
        parameters: list[torch.Tensor] = [p for model in models for p in model.parameters()]
        parameters += (p for o in optimizers for group in o.param_groups for p in group["params"])
        self._note_device(_training_device(parameters))
        if not self.is_measuring:
            return
        if self._recorder.ledger_needs_restart():
            self._recorder.restart_ledger()
        owned = {
            # In this order: an optimizer's state may refer to the parameters themselves.
            Category.optimizer: (
                t for o in optimizers for t in tensors_in(getattr(o, "state", ()))
            ),
            Category.gradients: (p.grad for p in parameters if p.is_leaf and p.grad is not None),
            Category.parameters: [*parameters, *(b for model in models for b in model.buffers())],
        }
        for category, tensors in owned.items():
            for storage in host_storages(tensors):
                self._recorder.seed(storage.data_ptr(), storage.nbytes(), category)
                if self._dispatch is not None:
                    self._dispatch.follow(storage)
        self._recorder.seeds_complete()

    def _note_device(self, device: torch.device) -> None:
        if device.type != "cpu" and self._method:
            self._method = ""
            self._recorder.detach_tap()
            self._recorder.pause_ledger()
            self._recorder.gap(
                "memory", f"this version measures CPU memory only, not {device.type}"
            )
            self._recorder.gap(
                "time.device_phases_s",
                "this version measures host time only, and a device runs behind the host",
            )
        if self._noted != (str(device), self._method):
            self._noted = (str(device), self._method)
            self._recorder.note_memory(*self._noted)
            if self._method == "dispatch":
                self._recorder.gap(
                    "memory",
                    "torch's allocator could not be tapped, or another open run has it; memory is "
                    "of scanned steps without torch.compile only, and leaves out kernels' scratch",
                )

    def wants_seed(self, step: int) -> bool:
        """Whether the end of this step is worth a walk of the model."""
        if (freed := self._recorder.parameters_freed()) != self._parameters_freed:
            self._parameters_freed = freed
            self._seed_until_step = step + _SEED_STEPS_AFTER_REPLACEMENT
        return self.is_measuring and (
            step <= self._seed_until_step
            or step % _SEED_EVERY_STEPS == 0
            or self._recorder.is_scanned(step)
            or self._recorder.ledger_needs_restart()
        )

    def tag_gradients(self, parameter_lists: list[list[torch.Tensor]]) -> None:
        for parameters in parameter_lists if self.is_measuring else ():
            if unusual := self._reader.tag_gradients(parameters):
                for storage in host_storages(unusual):
                    self._recorder.seed(storage.data_ptr(), storage.nbytes(), Category.gradients)

    def begin_step(self, models: Callable[[], list[Module]]) -> bool:
        """Starts the dispatch fallback if this step needs it. The caller then seeds."""
        if self._method != "dispatch" or not self._recorder.is_scanned(
            self._recorder.last_step + 1
        ):
            return False
        # A dispatch mode changes what torch.compile does.
        if self._dispatch or compat.has_compiled() or any(map(compat.is_compiled, models())):
            return False
        self._recorder.restart_ledger()
        self._dispatch = DispatchTap(self._recorder)
        return True

    def end_step(self) -> None:
        if self._dispatch is not None:
            self._dispatch.close()
            self._dispatch = None
            self._recorder.pause_ledger()
