"""Trains a weightless model for two steps, and tells the ledger of every tensor that this makes."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from stepscope import _core
from stepscope._plan.compat import unpacked_batches
from stepscope._plan.model import WeightlessModel, first_line
from stepscope._torch import compat
from stepscope._torch.memory import Category, tensors_in

# The second is the first with optimizer state in memory, as all later ones are.
_STEPS = 2


class _StorageTap(compat.TorchDispatchMode):
    """Fake storages have no address, so each is known by its Python object."""

    def __init__(self, events: _core.Rehearsal) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._events = events
        self._live: dict[int, tuple[int, weakref.ref[torch.UntypedStorage]]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in tensors_in(result):
            self._block_of(tensor)
        return result

    def _block_of(self, tensor: torch.Tensor) -> int:
        storage = tensor.untyped_storage()
        if (key := id(storage)) not in self._live:
            allocation = self._events.allocate(storage.nbytes(), torch.is_grad_enabled())
            freed = weakref.ref(storage, lambda _: self._events.free(self._live.pop(key)[0]))
            self._live[key] = allocation, freed
        return self._live[key][0]

    def categorize(self, tensors: Any, category: Category) -> None:
        for tensor in tensors_in(tensors):
            self._events.categorize(self._block_of(tensor), category)

    def close(self) -> None:
        self._live.clear()


def _train(model: WeightlessModel, batch_size: int, events: _core.Rehearsal) -> None:
    parameters = list(model.module.parameters())
    optimizer = model.new_optimizer()
    tap = _StorageTap(events)
    tap.categorize([parameters, list(model.module.buffers())], Category.parameters)
    with tap:
        for _ in range(_STEPS):
            events.enter("data")
            batch = model.new_batch(batch_size)
            events.enter("forward")
            loss = model.module(**batch).loss
            events.enter("backward")
            loss.backward()
            tap.categorize([p.grad for p in parameters], Category.gradients)
            events.enter("optimizer")
            optimizer.step()
            tap.categorize(optimizer.state, Category.optimizer)
            events.end_step()
            optimizer.zero_grad()
            del batch, loss
    tap.close()


def rehearse(model: WeightlessModel, batch_size: int) -> _core.Forecast:
    events = _core.Rehearsal()
    try:
        with model.mode, unpacked_batches():
            _train(model, batch_size, events)
    except Exception as error:  # The model's own code, which can raise anything.
        raise ValueError(
            f"cannot rehearse {model.setup.model!r} on a batch of {batch_size} by "
            f"{model.setup.seq_len}: {type(error).__name__}: {first_line(error)}; check --seq-len, "
            "or measure a few real steps if the model's work depends on its data"
        ) from error
    layer, rest = model.sharded_units()
    return events.forecast(
        model.setup.fsdp_shards,
        sum(p.nbytes for p in layer),
        sum(p.nbytes for p in rest),
        sum(p.nbytes for p in layer if p.requires_grad),
        sum(p.nbytes for p in rest if p.requires_grad),
    )
