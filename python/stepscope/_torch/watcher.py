"""Connects a run to the watched models, and does the rare work that the native hooks ask for.

src/bindings/step_hooks.cpp has what happens in every step. Neither keeps a model or tensor alive.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from stepscope._core import Recorder, StepHooks
from stepscope._guard import guarded, report
from stepscope._torch import compat, models
from stepscope._torch.counter import Counter
from stepscope._torch.device import DeviceWatch
from stepscope._torch.hooks import Hooks
from stepscope._torch.memory import MemoryWatch
from stepscope._torch.optimizers import Optimizers, is_nested_step
from stepscope._torch.parallelism import Parallelism
from stepscope._torch.scans import Scans
from stepscope._torch.tokens import Conventions

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence

    from stepscope._recording import RecordingRun
    from stepscope._torch.tokens import Count


class _Watched(NamedTuple):
    model: weakref.ref[torch.nn.Module]
    argument_names: tuple[str, ...]
    conventions: Conventions


class Watcher:
    def __init__(self, run: RecordingRun) -> None:
        self.recorder = run.recorder
        self._deferred = run.deferred
        self._device = DeviceWatch(run.recorder)
        self._memory = MemoryWatch(run.recorder, self._device)
        self.parallelism = Parallelism(run.recorder, run.job, self._memory)
        self._counter = counter = Counter(run.recorder, run.deferred, run.options)
        self.native = StepHooks(
            run.recorder,
            self,
            counter.reader,
            counter.meter,
            torch.is_grad_enabled,
            run.deferred.waiting,
        )
        self._hooks: Hooks | None = None
        self._watched: dict[int, _Watched] = {}  # By the id of each layer that may be called.
        self._unwatched: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._optimizers = Optimizers(self.native)
        self._scans = Scans(run.recorder, self._models, self._optimizers.all)
        self._is_in_pass = False
        self._parameter_counts: tuple[int, int] | None = None

    # For the run and its adapter

    @property
    def is_watching(self) -> bool:
        return self._hooks is not None

    @guarded("watch")
    def watch(self, model: torch.nn.Module, optimizer: Any) -> None:
        self._hooks = self._hooks or Hooks(self.native)
        layers = models.layers_of(model)
        conventions = models.conventions_of(layers)
        for index, layer in enumerate(layers):
            forget = functools.partial(self._forget, id(layer))
            names = models.positional_names(layers[index:])
            self._watched[id(layer)] = _Watched(weakref.ref(layer, forget), names, conventions)
            self.native.watch(layer, conventions.drops_first_label)
            self._hooks.wrap_calls_of(type(layer))
        self._optimizers.give(optimizer)
        self.seed(is_training=False)
        self.native.needs_seed = True
        self.recorder.note_model_traits(*models.traits_of(layers[-1]))

    @guarded("watch")
    def count_memory_of(self, model: torch.nn.Module) -> None:
        """Adds a model that is in memory but is not trained, such as a reference model."""
        self._unwatched.add(model)

    def complete_batches_with(self, complete: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        """Lets an adapter add what it knows to the arguments that the model is given."""
        self._counter.complete_batch = complete
        self.native.counts_in_python = True

    def count_given(self, batch: Any, given: Sequence[Count]) -> None:
        conventions = next((w.conventions for w in self._watched.values()), Conventions())
        self._counter.count_given(batch, given, conventions)

    @contextlib.contextmanager
    def training_pass(self, model: torch.nn.Module, batch: Any) -> Iterator[None]:
        """Finds the FLOPs of a framework's own pass, which need not call the model."""
        self._counter.begin_pass(model, batch)
        self._is_in_pass = self.native.counts_in_python = True
        try:
            yield
        finally:
            self._is_in_pass = False
            self._counter.forward_end()

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        """Makes the hooks pass calls on unseen."""
        was_busy, self.native.is_busy = self.native.is_busy, True
        try:
            yield
        finally:
            self.native.is_busy = was_busy or self.native.is_closed

    def close(self, *, finished: bool) -> None:
        if self._hooks is None:
            return
        self._hooks.remove()
        self._device.close(finished=finished)
        self.native.close()  # A wrapper that someone kept now only passes calls on.
        self.parallelism.close()
        self._counter.close()
        self.seed()
        self.finish_scan()
        self._memory.end_step()
        if self.recorder.last_step and not self.native.saw_forward:
            self.recorder.gap(
                "time.phases_s.forward",
                "no call of the watched model was seen, as when it runs inside a compiled function "
                "or through .forward(); its time is under other, unless run.phase marks it",
            )

    def _forget(self, key: int, _: object) -> None:
        self._watched.pop(key, None)
        self.native.forget(key)

    def _models(self) -> list[torch.nn.Module]:
        """The watched models, without those that another of them wraps."""
        layers = [
            m for watched in list(self._watched.values()) if (m := watched.model()) is not None
        ]
        wrapped = {id(compat.wrapped_module(layer)) for layer in layers}
        return [layer for layer in layers if id(layer) not in wrapped]

    def _find(self, module: torch.nn.Module) -> _Watched | None:
        """The module itself, or the watched model inside a compiled wrapper."""
        is_wrapper = isinstance(module, compat.compiled_module_type())
        layers = models.layers_of(module) if is_wrapper else [module]
        return next(filter(None, (self._watched.get(id(m)) for m in layers)), None)

    # For the native hooks. The guard also keeps torch.compile out of them.

    def report(self, what: str, error: Exception) -> None:
        report(self, what, error)

    @guarded("memory")
    def seed(self, *, is_training: bool = True) -> None:
        """Walks the models."""
        self.native.needs_seed = False
        if not (watched := self._models()):
            return
        if not self.native.is_closed:
            self.parallelism.follow(watched, is_training=is_training)
        self._device.follow(watched)
        self._memory.seed([*watched, *self._unwatched], self._optimizers.all())
        self.native.steps_in_python = (
            self._memory.is_untapped or self._device.is_on or bool(self.parallelism.collectives)
        )
        self._counter.follow(watched)
        if (counts := models.parameter_counts(watched)) != self._parameter_counts:
            self._parameter_counts = counts
            self.recorder.note_model(type(models.layers_of(watched[0])[-1]).__name__, *counts)

    @guarded("memory")
    def seed_again(self) -> None:
        if self._memory.needs_seeds:
            self.seed()

    @guarded("memory")
    def before_step(self) -> None:
        if self._memory.begin_step(self._models) or self.native.needs_seed:
            self.seed()

    @guarded("steps")
    def after_step(self) -> None:
        self._memory.end_step()
        if self.parallelism.collectives is not None:
            self.parallelism.collectives.book.flush()
        if self._device.is_on:
            self._device.after_step()
        self._deferred.deliver_ready()

    @guarded("time.phases_s.forward")
    def wraps_watched(self, module: torch.nn.Module) -> bool:
        return self._find(module) is not None

    @guarded("tokens")
    def count_call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if not self._is_in_pass and (watched := self._find(args[0])) is not None:
            names, conventions = watched.argument_names, watched.conventions
            self._counter.count_call(args[0], names, args[1:], kwargs, conventions)

    @guarded("flops")
    def price_call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._counter.price(args[0], kwargs)

    @guarded("time.phases_s.forward")
    def after_forward(self) -> None:
        if not self._is_in_pass:
            self._counter.forward_end()
        if self._scans.open:
            self._scans.open.forward_end()

    @guarded("memory")
    def parameters(self) -> list[torch.nn.Parameter]:
        return [parameter for model in self._models() for parameter in model.parameters()]

    @guarded("memory")
    def name_gradients(self, gradients: list[torch.Tensor]) -> None:
        self._memory.name_blocks(gradients, Recorder.Category.gradients)

    @guarded("time.phases_s.optimizer")
    def accepts(self, optimizer: Any) -> bool:
        several = self.native.has_explicit_steps
        return self._optimizers.accepts(optimizer, self._models, several=several)

    @guarded("time.phases_s.optimizer")
    def is_nested_step(self) -> bool:
        return is_nested_step()

    @guarded("memory.modules")
    def scan_forward(self, module: torch.nn.Module) -> None:
        self._scans.forward_begin(module)
        self.native.is_scanning = self._scans.open is not None

    @guarded("memory.modules")
    def scan_graph(self, outputs: Any) -> None:
        if self._scans.open:
            self._scans.open.hook_graph(outputs)

    @guarded("memory.modules")
    def scan_backward(self) -> None:
        if self._scans.open:
            self._scans.open.backward_begin()

    @guarded("memory.modules")
    def scan_optimizer(self) -> None:
        self._scans.optimizer_begin()

    @guarded("memory.modules")
    def pause_scan(self) -> None:
        if self._scans.open:
            self._scans.open.pause()

    @guarded("memory.modules")
    def finish_scan(self) -> None:
        self.native.is_scanning = False
        self._scans.finish()
