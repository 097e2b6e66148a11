"""Follows TRL's online trainers: generation, rewards and weight sync, by TRL's own marks."""

from __future__ import annotations

import inspect
import sys
import time
from typing import TYPE_CHECKING, Any

import torch

from stepscope._guard import guarded
from stepscope._torch.hooks import listeners, seen_as

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from stepscope._recording import RecordingRun
    from stepscope._torch.watcher import Watcher

# By the last word of a mark's name, as in "GRPOTrainer.vLLM.generate".
_PHASES = {"generate": "generation", "generate_batch": "generation", "sync_weights": "weight_sync"}
_REWARDS = "_calculate_rewards"


def follow_online_trainer(trainer: Any, run: RecordingRun, watcher: Watcher) -> None:
    profiling = sys.modules.get("trl.extras.profiling")
    if profiling is None or not any(k.__module__.startswith("trl.") for k in type(trainer).__mro__):
        return
    marks = _Marks(run, watcher)
    if hasattr(trainer, _REWARDS):
        run.patches.wrap(trainer, _REWARDS, marks.as_reward, again=True)
    if (context := getattr(profiling, "ProfilingContext", None)) is not None:
        run.patches.wrap(context, "__enter__", marks.entering)
        run.patches.wrap(context, "__exit__", marks.leaving)
    if type(trainer).__name__.endswith("DistillationTrainer"):
        run.patches.wrap(trainer, "compute_loss", marks.counting_batch, again=True)


class _Marks:
    def __init__(self, run: RecordingRun, watcher: Watcher) -> None:
        self.recorder = run.recorder
        self._run, self._watcher = run, watcher
        self._scopes: dict[int, AbstractContextManager[None]] = {}  # By the id of each mark,
        self._reward_starts: dict[int, int] = {}  # and so is this.
        self._is_rewarding = False
        self._counted_calls = 0

    def as_reward(self, original: Any) -> Any:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not self.recorder.is_in_step_phase():
                return original(*args, **kwargs)
            self._count_completions(original, args, kwargs)
            try:
                self._is_rewarding = True
                with self._run.phase("reward", in_step=True):
                    return original(*args, **kwargs)
            finally:
                self._is_rewarding = False

        return wrapper

    @guarded("tokens.generated")
    def _count_completions(self, function: Any, args: Any, kwargs: Any) -> None:
        """Unless they came through `generate`, and were counted there."""
        generation = self._watcher.generation
        if generation.calls == self._counted_calls:
            given = inspect.signature(function).bind(*args, **kwargs).arguments
            if (completions := given.get("completion_ids_list")) is not None:
                generation.count_lists(completions)
        self._counted_calls = generation.calls

    def entering(self, original: Any) -> Any:
        def wrapper(mark: Any) -> Any:
            self._enter(mark)
            return original(mark)

        return wrapper

    def leaving(self, original: Any) -> Any:
        def wrapper(mark: Any, *error: Any) -> Any:
            self._leave(mark, error)
            return original(mark, *error)

        return wrapper

    @guarded("time.phases_s")
    def _enter(self, mark: Any) -> None:
        last = mark.name.rpartition(".")[2]
        if self._is_rewarding:
            if last != _REWARDS:
                self._reward_starts[id(mark)] = time.perf_counter_ns()
        elif last in _PHASES and self.recorder.is_in_step_phase():
            scope = self._scopes[id(mark)] = self._run.phase(_PHASES[last], in_step=True)
            scope.__enter__()

    @guarded("time.phases_s")
    def _leave(self, mark: Any, error: Any) -> None:
        if (scope := self._scopes.pop(id(mark), None)) is not None:
            scope.__exit__(*error)
        elif (start := self._reward_starts.pop(id(mark), None)) is not None:
            self.recorder.note_reward(mark.name.partition(".")[2], time.perf_counter_ns() - start)

    def counting_batch(self, original: Any) -> Any:
        """A distillation trainer calls the student's layers, and never the student."""
        unseen = seen_as(listeners.unseen())(original)

        def wrapper(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            if "completion_ids" not in inputs or not self.recorder.is_in_step_phase():
                return original(model, inputs, *args, **kwargs)
            self._count(inputs)
            return unseen(model, inputs, *args, **kwargs)

        return wrapper

    @guarded("tokens")
    def _count(self, inputs: Any) -> None:
        ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
        mask = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1)
        batch = {"input_ids": ids, "attention_mask": mask}
        self._watcher.count_given(batch, (None, None, None, inputs["completion_mask"].sum()))
