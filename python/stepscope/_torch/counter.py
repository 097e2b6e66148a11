"""Gives the recorder the counts of each batch: at once from the host, and later from a device."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from stepscope import _core
from stepscope._guard import guarded
from stepscope._torch import stored, tokens, transfer
from stepscope._torch.flops.estimator import Estimator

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
        self.recorder = recorder
        self._deferred = deferred
        self.reader = _core.TensorReader(recorder, torch.Tensor)
        self._estimator = Estimator(recorder, options.peak_flops)
        self.meter = self._estimator.meter
        self._pairs_on_device: tuple[torch.Tensor, int, bool] | None = None
        self.shares_rows = False  # Another rank counts them: this one has a later part of each.
        self.complete_batch: Callable[[dict[str, Any]], dict[str, Any]] | None = None

    def follow(self, models: list[torch.nn.Module]) -> None:
        """Called at each walk of the models."""
        self._estimator.follow(models)

    @guarded("flops")
    def forward_end(self, *, raised: bool) -> None:
        if raised:  # The next pass is followed instead.
            self.abandon()
        elif self.is_tracing:
            self._estimator.finish()
            self._defer_pairs()

    @property
    def is_tracing(self) -> bool:
        return self._estimator.is_tracing

    def abandon(self) -> None:
        """Stops following the pass under way."""
        self._pairs_on_device = None
        self._estimator.abandon()

    @guarded("flops")
    def begin_pass(self, model: torch.nn.Module, batch: Any) -> None:
        named = tokens.name_arguments((), [batch], {})
        self._set_batch(named, tokens.Conventions(), None)
        self.estimate_flops(model, named)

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
        if self.shares_rows or not self.reader.count_named(named, *conventions):
            self._count_other_batch(named, conventions)
            self._set_batch(named, conventions, None)
        self.estimate_flops(module, named)

    def _count_other_batch(self, named: dict[str, Any], conventions: tokens.Conventions) -> None:
        main_input, counts = tokens.read_batch(named, conventions)
        if self.shares_rows:
            counts = counts._replace(samples=0)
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
        if isinstance(batch, Mapping) and not stored.items(batch):
            batch = dict(batch)  # It holds no dict, and the caller has asked that it be read.
        named = {} if batch is None else tokens.name_arguments((), [batch], {})
        seen = tokens.read_batch(named, conventions).counts
        if batch is not None and all(count is None for count in seen):
            self.recorder.fault(
                "tokens", f"count_tokens found no tensor in a {type(batch).__name__}"
            )
        counts = tokens.Counts(*(s if g is None else g for s, g in zip(seen, given, strict=True)))
        # Asked with no counts, or the recorder would take FLOPs from them. A batch says more.
        if (step := self.recorder.count_tokens(None, None, None, None)) is None:
            return
        on_host = _host_counts(counts)
        self.recorder.add_late_counts(step, True, *on_host)
        if batch is None:
            self._defer(counts, step, given=True, flops_from=on_host)
            return
        self._defer(counts, step, given=True)
        if not self.is_tracing:
            self._set_batch(named, conventions, step)
            self.estimate_flops(None, named)

    @guarded("flops")
    def _set_batch(
        self, named: dict[str, Any], conventions: tokens.Conventions, given_for: int | None
    ) -> None:
        pairs = tokens.document_pairs(named, conventions)
        if isinstance(pairs, torch.Tensor) and _is_on_device(pairs):
            step = self.recorder.last_step + 1 if given_for is None else given_for
            self._pairs_on_device, pairs = (pairs, step, given_for is not None), 0
        self._estimator.set_batch(named, None if pairs is None else int(pairs), given_for)

    def estimate_flops(self, called: torch.nn.Module | None, named: dict[str, Any]) -> None:
        if not self.meter.estimate(called):
            self._estimator.study(called, named)
        if self._pairs_on_device is not None and not self.is_tracing:
            self._defer_pairs()

    @guarded("flops")
    def _defer_pairs(self) -> None:
        waiting, self._pairs_on_device = self._pairs_on_device, None
        if waiting is not None:
            pairs, step, given = waiting
            deliver = functools.partial(self.meter.add_document_pairs, step, given)
            self._deferred.add(pairs, deliver)

    def _defer(
        self,
        counts: tokens.Counts,
        step: int,
        *,
        given: bool,
        flops_from: list[int | None] | None = None,
    ) -> None:
        """With `flops_from`, the counts that are on the host, the whole set also gives FLOPs."""
        waiting = {place: count for place, count in enumerate(counts) if _is_on_device(count)}
        deliver = functools.partial(self._deliver, step, given, list(waiting), flops_from)
        if waiting:
            together = torch.stack(
                [torch.as_tensor(c).reshape(()).long() for c in waiting.values()]
            )
            self._deferred.add(together, deliver)
        elif flops_from is not None:
            deliver([])

    def _deliver(
        self,
        step: int,
        given: bool,
        places: list[int],
        flops_from: list[int | None] | None,
        values: list[int],
    ) -> None:
        known = dict(zip(places, values, strict=True))
        self.recorder.add_late_counts(
            step, given, *map(known.get, range(len(tokens.Counts._fields)))
        )
        if flops_from is not None:
            samples, slots, _, _ = (known.get(i, count) for i, count in enumerate(flops_from))
            self.meter.add_counts(step, samples, slots)
