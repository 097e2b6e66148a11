"""Marks what the Trainer has no event for: the start of a fetch, evaluation or save, and failure.

The wrappers go on one Trainer object, until its run ends. Its class is left alone.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from stepscope import _core
from stepscope._patches import around, called_from_c
from stepscope._torch.hooks import listeners, seen_as
from stepscope.hf import _compat

if TYPE_CHECKING:
    from stepscope._recording import RecordingRun

_FETCH = "get_batch_samples"


def wrap_trainer(trainer: Any, run: RecordingRun) -> None:
    hooks = _TrainerHooks(trainer, run)
    for owner, name, make_wrapper in (
        (trainer, _FETCH, hooks.as_fetch),
        # The loss may run other models before the watched one, as DPO's reference pass does.
        (trainer, "compute_loss", run.in_phase("forward", training_only=True)),
        (trainer, "log", around(_core.FiguresInLogs(run.recorder, run.job.watch, run.job))),
        (trainer, "evaluate", run.in_phase("evaluation")),
        (trainer, "predict", run.in_phase("evaluation")),
        (trainer, _compat.SAVE_CHECKPOINT, run.in_phase("checkpoint")),
        (trainer.callback_handler, "on_save", run.in_phase("checkpoint")),
        (_compat.checkpointer_at_sigterm(trainer), _compat.SAVE_AT_SIGTERM, hooks.as_termination),
        *((*method, around(_core.OnError(run.end))) for method in _compat.loop_methods(trainer)),
    ):
        if hasattr(owner, name):
            run.patches.wrap(owner, name, make_wrapper, again=True)


class _TrainerHooks:
    def __init__(self, trainer: Any, run: RecordingRun) -> None:
        self._run, self._trainer = run, trainer
        self._skips_batches = trainer.state.global_step > 0 and not trainer.args.ignore_data_skip

    def as_fetch(self, original: Any) -> Any:
        fetch = functools.wraps(original)(seen_as(listeners.fetch())(original))
        skip = self._run.in_phase("resume")(seen_as(listeners.unseen())(original))

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            # A resumed run's first fetch reads past the batches that were trained on.
            skips, self._skips_batches = self._skips_batches, False
            if vars(self._trainer).get(_FETCH) is wrapper and self._run.recorder.active:
                self._run.patches.put(self._trainer, _FETCH, called_from_c(fetch))
            return (skip if skips else fetch)(*args, **kwargs)

        return wrapper if self._skips_batches else fetch

    def as_termination(self, original: Any) -> Any:
        """The Trainer saves with no event, and then ends as if it had finished."""

        def wrapper() -> None:
            self._run.stopped_by = KeyboardInterrupt("SIGTERM")
            original()
            args, state = self._trainer.args, self._trainer.state
            if args.should_save:
                self._run.log_artifact(_compat.checkpoint_directory(args, state), kind="checkpoint")

        return wrapper
