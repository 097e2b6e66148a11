"""Gives the recorder the counts of each batch: at once from the host, and later from a device."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch

from stepscope import _core
from stepscope._guard import guarded
from stepscope._torch import tokens, transfer

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from stepscope._deferred import Deferred
    from stepscope._options import Options


def _is_on_device(count: tokens.Count) -> bool:
    return isinstance(count, torch.Tensor) and not transfer.is_on_host(count)


def _host_counts(counts: tokens.Counts) -> list[int | None]:
    return [None if count is None or _is_on_device(count) else int(count) for count in counts]


class Counter:
    def __init__(self, recorder: _core.Recorder, deferred: Deferred, options: Options) -> None:
        self.is_tracing = False
        self.recorder = recorder
        self._deferred = deferred
        self._reader = _core.TensorReader(recorder, torch.Tensor)
        # An adapter may add what it knows to the arguments that the model is given.
        self.complete_batch: Callable[[dict[str, Any]], dict[str, Any]] | None = None

    def follow(self, models: list[torch.nn.Module]) -> None:
        """Called at each walk of the models."""

    def forward_end(self) -> None:
        """Called after a model's call, only while `is_tracing`."""

    def close(self) -> None:
        """Called before the last walk."""

    @guarded("tokens")
    def count_call(
        self,
        module: torch.nn.Module,
        names: Sequence[str],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        conventions: tokens.Conventions,
    ) -> None:
        """Counts the batch in the arguments of a model's call. `names` are those of `args`."""
        named = tokens.name_arguments(names, args, kwargs)
        if self.complete_batch is not None:
            named = self.complete_batch(named)
        if self._reader.count_padded_batch(named, conventions.drops_first_label):
            return
        main_input, counts = tokens.read_batch(named, conventions)
        self.recorder.saw_batch(
            () if main_input is None else main_input.shape, *_host_counts(counts)
        )
        self._defer(counts, self.recorder.last_step + 1, given=False)
        for value in named.values():
            if type(value) is torch.Tensor and value.layout is torch.strided:
                self.recorder.claim_batch(value.data_ptr())

    def count_given(
        self, batch: Any, given: Sequence[tokens.Count], conventions: tokens.Conventions
    ) -> None:
        seen = tokens.Counts()
        if batch is not None:
            seen = tokens.read_batch(tokens.name_arguments((), [batch], {}), conventions).counts
            if all(count is None for count in seen):
                self.recorder.fault(
                    "tokens", f"count_tokens found no tensor in a {type(batch).__name__}"
                )
        counts = tokens.Counts(*(s if g is None else g for s, g in zip(seen, given, strict=True)))
        if (step := self.recorder.count_tokens(*_host_counts(counts))) is not None:
            self._defer(counts, step, given=True)

    def _defer(self, counts: tokens.Counts, step: int, *, given: bool) -> None:
        waiting = {place: count for place, count in enumerate(counts) if _is_on_device(count)}
        if waiting:
            together = torch.stack(
                [torch.as_tensor(c).reshape(()).long() for c in waiting.values()]
            )
            deliver = functools.partial(self._deliver, step, given, list(waiting))
            self._deferred.add(transfer.to_host(together), deliver)

    def _deliver(self, step: int, given: bool, places: list[int], values: list[int]) -> None:
        known = dict(zip(places, values, strict=True))
        self.recorder.add_late_counts(
            step, given, *map(known.get, range(len(tokens.Counts._fields)))
        )
