"""Marks what the Trainer has no event for: the start of a fetch, evaluation or save, and failure.

The wrappers go on one Trainer object, until its run ends. Its class is left alone.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from stepscope import _core
from stepscope._guard import guarded
from stepscope._torch.hooks import listeners, seen_as
from stepscope.hf import _compat

if TYPE_CHECKING:
    from stepscope._recording import RecordingRun


def wrap_trainer(trainer: Any, run: RecordingRun) -> None:
    hooks = _TrainerHooks(trainer, run)
    for owner, name, make_wrapper in (
        (trainer, "get_batch_samples", hooks.as_fetch),
        # The loss may run other models before the watched one, as DPO's reference pass does.
        (trainer, "compute_loss", run.in_phase("forward", training_only=True)),
        (trainer, "log", hooks.with_our_figures),
        (trainer, "evaluate", run.in_phase("evaluation")),
        (trainer, "predict", run.in_phase("evaluation")),
        (trainer, _compat.SAVE_CHECKPOINT, run.in_phase("checkpoint")),
        (trainer.callback_handler, "on_save", run.in_phase("checkpoint")),
        (_compat.checkpointer_at_sigterm(trainer), _compat.SAVE_AT_SIGTERM, hooks.as_termination),
        *((*method, hooks.ending_on_failure) for method in _compat.loop_methods(trainer)),
    ):
        if hasattr(owner, name):
            run.patches.wrap(owner, name, make_wrapper, again=True)


class _TrainerHooks:
    def __init__(self, trainer: Any, run: RecordingRun) -> None:
        self.recorder = run.recorder
        self._run, self._trainer = run, trainer
        self._live = _core.LiveFigures(run.recorder, run.job.watch)
        self._skips_batches = trainer.state.global_step > 0 and not trainer.args.ignore_data_skip

    def as_fetch(self, original: Any) -> Any:
        fetch = seen_as(listeners.begin_fetch)(original)
        skip = self._run.in_phase("resume")(seen_as(listeners.begin_unseen)(original))

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            # A resumed run's first fetch reads past the batches that were trained on.
            skips, self._skips_batches = self._skips_batches, False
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

    def with_our_figures(self, original: Any) -> Any:
        """By `on_log` the history is written and the integrations are served: too late."""

        def wrapper(logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
            self._add_figures(logs)
            return original(logs, *args, **kwargs)

        return wrapper

    @guarded("trainer.log")
    def _add_figures(self, logs: dict[str, Any]) -> None:
        # In place: the last of these dicts is also the metrics that train() returns.
        if "loss" in logs or "train_runtime" in logs:
            logs.update(self._live.read("train_runtime" in logs, self._run.job.ranks_per_batch))

    def ending_on_failure(self, original: Any) -> Any:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                return original(*args, **kwargs)
            except BaseException as error:
                self._run.end(error)
                raise

        return wrapper
