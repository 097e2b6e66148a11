"""Turns what the hooks see into calls on the recorder. It keeps no model or tensor alive."""

from __future__ import annotations

import contextlib
import functools
import weakref
from threading import get_ident
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from stepscope._guard import guarded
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
    from collections.abc import Iterator, Sequence

    from stepscope._recording import RecordingRun
    from stepscope._torch.tokens import Count


class _Watched(NamedTuple):
    model: weakref.ref[torch.nn.Module]
    argument_names: tuple[str, ...]
    conventions: Conventions


class Watcher:
    def __init__(self, run: RecordingRun) -> None:
        self.recorder = run.recorder
        self._run = run
        self._device = DeviceWatch(run.recorder)
        self._memory = MemoryWatch(run.recorder, self._device)
        self.parallelism = Parallelism(run.recorder, run.job, self._memory)
        self.counter = Counter(run.recorder, run.deferred, run.options)
        self._hooks: Hooks | None = None
        self._watched: dict[int, _Watched] = {}  # By the id of each layer that may be called.
        self._unwatched: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._optimizers = Optimizers()
        self._scans = Scans(run.recorder, self._models, self._optimizers.all)
        self._parameter_counts: tuple[int, int] | None = None
        self._busy = (
            False  # Inside a forward, backward or fetch: calls nested in it are part of it.
        )
        self._step_depth = 0  # An optimizer's `step` may call another, or its base class's.
        self._stepping = 0  # The id of the outermost.
        self._scaler_skipped = False
        self._explicit_steps = False
        self._closed = False
        self._needs_seed = True
        self._backwards = 0  # In this step.
        self._saw_forward = False

    # Set-up and tear-down

    @property
    def is_watching(self) -> bool:
        return self._hooks is not None

    @guarded("watch")
    def watch(self, model: torch.nn.Module, optimizer: Any) -> None:
        self._hooks = self._hooks or Hooks(self)
        layers = models.layers_of(model)
        conventions = models.conventions_of(layers)
        for index, layer in enumerate(layers):
            forget = functools.partial(self._forget, id(layer))
            names = models.positional_names(layers[index:])
            self._watched[id(layer)] = _Watched(weakref.ref(layer, forget), names, conventions)
            self._hooks.wrap_calls_of(type(layer))
        self._optimizers.give(optimizer)
        self._seed(is_training=False)
        self._needs_seed = True
        self.recorder.note_model_traits(*models.traits_of(layers[-1]))

    @guarded("watch")
    def count_memory_of(self, model: torch.nn.Module) -> None:
        """Adds a model that is in memory but is not trained, such as a reference model."""
        self._unwatched.add(model)

    def _forget(self, key: int, _: object) -> None:
        self._watched.pop(key, None)

    def _models(self) -> list[torch.nn.Module]:
        """The watched models, without those that another of them wraps."""
        layers = [
            m for watched in list(self._watched.values()) if (m := watched.model()) is not None
        ]
        wrapped = {id(compat.wrapped_module(layer)) for layer in layers}
        return [layer for layer in layers if id(layer) not in wrapped]

    @guarded("memory")
    def _seed(self, *, is_training: bool = True) -> None:
        self._needs_seed = False
        if not (watched := self._models()):
            return
        if not self._closed:
            self.parallelism.follow(watched, is_training=is_training)
        self._device.follow(watched)
        self._memory.seed([*watched, *self._unwatched], self._optimizers.all())
        self.counter.follow(watched)
        if (counts := models.parameter_counts(watched)) != self._parameter_counts:
            self._parameter_counts = counts
            self.recorder.note_model(type(models.layers_of(watched[0])[-1]).__name__, *counts)

    def close(self, *, finished: bool) -> None:
        if self._hooks is None:
            return
        self._hooks.remove()
        self._device.close(finished=finished)
        self._busy = self._closed = True  # A wrapper that someone kept now only passes calls on.
        self.parallelism.close()
        self.counter.close()
        self._seed()
        self._scans.finish()
        self._memory.end_step()
        if self.recorder.last_step and not self._saw_forward:
            self.recorder.gap(
                "time.phases_s.forward",
                "no call of the watched model was seen, as when it runs inside a compiled function "
                "or through .forward(); its time is under other, unless run.phase marks it",
            )

    # Steps

    def _before_step(self) -> None:
        if (self._memory.is_untapped and self._memory.begin_step(self._models)) or self._needs_seed:
            self._seed()

    def use_explicit_steps(self) -> None:
        self._explicit_steps = True
        self.recorder.use_explicit_steps()

    def before_explicit_step(self) -> None:
        self._explicit_steps = True
        self._before_step()

    @guarded("memory")
    def before_step_ends(self) -> None:
        if self._memory.wants_seed(self.recorder.last_step + 1):
            self._seed()
        if self._scans.open:
            self._scans.finish()

    def after_step(self) -> None:
        self._backwards = 0
        if self._memory.is_untapped:
            self._memory.end_step()
        if self.parallelism.collectives is not None:
            self.parallelism.collectives.book.flush()
        if self._device.is_on:
            self._device.after_step()
        self._run.deferred.deliver_ready()

    # Data

    @guarded("time.phases_s.data")
    def fetch_begin(self, *_: object, makes_iterator: bool = False) -> bool:
        # A loader that another thread reads ahead from costs the training thread nothing.
        if self._busy or get_ident() != self._run.thread_id:
            return False
        self._busy = True
        self.recorder.fetch_begin(makes_iterator)
        if self._scans.open:
            self._scans.open.pause()
        return True

    @guarded("time.phases_s.data")
    def iter_begin(self, *_: object) -> bool:
        return self.fetch_begin(makes_iterator=True)

    @guarded("time.phases_s.data")
    def fetch_end(self, error: BaseException | None) -> None:
        exhausted = isinstance(error, StopIteration)
        self._leave(None if exhausted else error)
        self.recorder.fetch_end(exhausted)

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        """Makes the hooks pass calls on unseen."""
        was_busy, self._busy = self._busy, True
        try:
            yield
        finally:
            self._busy = was_busy or self._closed

    def _leave(self, error: BaseException | None) -> None:
        self._busy = self._closed
        if error is not None:
            self.recorder.mark_exception()

    # Forward

    @guarded("time.phases_s.forward")
    def forward_begin(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        module = args[0]
        if self._busy or (watched := self._watched.get(id(module)) or self._inside(module)) is None:
            return False
        self._run.thread_id = get_ident()
        self._saw_forward = True
        with_grad = torch.is_grad_enabled()
        if with_grad:
            self._before_step()
        self._busy = True
        if self.recorder.forward_begin(module.training, with_grad):
            self.counter.count_call(
                module, watched.argument_names, args[1:], kwargs, watched.conventions
            )
            if self.recorder.is_scanned(self.recorder.last_step + 1):
                self._scans.forward_begin(module)
        return True

    def _inside(self, module: torch.nn.Module) -> _Watched | None:
        """The watched model inside a compiled wrapper."""
        if not isinstance(module, compat.compiled_module_type()):
            return None
        return next(
            filter(None, (self._watched.get(id(m)) for m in models.layers_of(module))), None
        )

    @guarded("time.phases_s.forward")
    def forward_end(self, error: BaseException | None) -> None:
        self._leave(error)
        self.recorder.forward_end()
        if self.counter.is_tracing:
            self.counter.forward_end()
        if self._scans.open:
            self._scans.open.forward_end()

    def count_given(self, batch: Any, given: Sequence[Count]) -> None:
        conventions = next((w.conventions for w in self._watched.values()), Conventions())
        self.counter.count_given(batch, given, conventions)

    # Backward

    @guarded("time.phases_s.backward")
    def backward_begin(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        if self._busy:
            return False
        if self._needs_seed:
            self._seed()
        self._busy = True
        if scan := self._scans.open:
            scan.hook_graph(args[0] if args else kwargs.get("tensors"))
        self.recorder.backward_begin()
        if scan:
            scan.backward_begin()
        return True

    @guarded("time.phases_s.backward")
    def backward_end(self, error: BaseException | None) -> None:
        self._leave(error)
        self.recorder.backward_end()
        if self._scans.open:
            self._scans.open.pause()
        # Later passes of a step mostly add to the same gradients, so they wait for the optimizer.
        self._backwards += 1
        if self._backwards == 1:
            self._tag_gradients()

    def _tag_gradients(self) -> None:
        if groups := self._optimizers.parameter_lists():
            self._memory.tag_gradients(groups)
        else:
            self._memory.tag_gradients([list(model.parameters()) for model in self._models()])

    # Optimizer

    def _is_ours(self, optimizer: Any) -> bool:
        return self._optimizers.accepts(optimizer, self._models, several=self._explicit_steps)

    @guarded("time.phases_s.optimizer")
    def optimizer_begin(self, optimizer: Any) -> None:
        if self._busy or not self._is_ours(optimizer):
            return
        # An exception skips the closing hook, so a depth above zero is checked against the stack.
        self._step_depth = self._step_depth + 1 if self._step_depth and is_nested_step() else 1
        if self._step_depth == 1:
            self._stepping = id(optimizer)
            self.recorder.optimizer_begin()
            if self._backwards != 1:
                self._tag_gradients()
            if self._scans.open:
                self._scans.optimizer_begin()

    @guarded("time.phases_s.optimizer")
    def optimizer_end(self, optimizer: Any) -> None:
        if self._busy or not self._step_depth:
            return
        if id(optimizer) != self._stepping and not self._is_ours(optimizer):
            return
        self._step_depth -= 1
        if self._step_depth == 0:
            self._scaler_skipped = False
            # A fused optimizer is always called, and skips the update itself.
            overflow = getattr(optimizer, "found_inf", None)
            self._complete(skipped=overflow is not None and overflow.is_cpu and bool(overflow))

    def _complete(self, *, skipped: bool) -> None:
        if not self._explicit_steps:
            self.before_step_ends()
        if self.recorder.optimizer_end(skipped):
            self.after_step()

    @guarded("time.phases_s.optimizer")
    def scaler_begin(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        if self._busy or not self._is_ours(args[1] if len(args) > 1 else kwargs.get("optimizer")):
            return False
        self._scaler_skipped = True  # Until the optimizer shows otherwise.
        self.recorder.optimizer_begin()
        return True

    @guarded("time.phases_s.optimizer")
    def scaler_end(self, error: BaseException | None) -> None:
        if self._scaler_skipped and error is None:
            self._complete(skipped=True)
