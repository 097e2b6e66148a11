"""Marks what the Trainer has no event for: the start of a fetch, evaluation or save, and failure."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from stepscope._patches import Patches
from stepscope.hf import _compat

if TYPE_CHECKING:
    from collections.abc import Callable

    from stepscope._recording import RecordingRun
    from stepscope._torch.watcher import Watcher


class TrainerHooks:
    """Wrappers on one Trainer object. Its class, and other Trainers, are left alone."""

    def __init__(
        self,
        trainer: Any,
        run: RecordingRun,
        watcher: Watcher,
        on_failure: Callable[[BaseException], None],
    ) -> None:
        self._run, self._watcher, self._on_failure = run, watcher, on_failure
        self._outside_depth = 0
        self._skips_batches = trainer.state.global_step > 0 and not trainer.args.ignore_data_skip
        self._patches, self._failure_patches = Patches(), Patches()
        for owner, name, make_wrapper in (
            (trainer, "get_batch_samples", self._as_fetch),
            (trainer, "compute_loss", self._as_forward),
            (trainer, "evaluate", self._as_phase("evaluation")),
            (trainer, "predict", self._as_phase("evaluation")),
            (trainer, _compat.SAVE_CHECKPOINT, self._as_phase("checkpoint")),
            (trainer.callback_handler, "on_save", self._as_phase("checkpoint")),
        ):
            if hasattr(owner, name):
                self._patches.wrap(owner, name, make_wrapper)
        for owner, name in _compat.loop_methods(trainer):
            self._failure_patches.wrap(owner, name, self._ending_on_failure)

    def remove(self) -> None:
        self._failure_patches.remove()
        self._patches.remove()

    def _as_phase(self, name: str) -> Callable[[Any], Any]:
        def make_wrapper(original: Any) -> Any:
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                self._outside_depth += 1
                try:
                    with self._run.phase(name):
                        return original(*args, **kwargs)
                finally:
                    self._outside_depth -= 1

            return wrapper

        return make_wrapper

    def _as_forward(self, original: Any) -> Any:
        """The loss may run other models before the watched one, as DPO's reference pass does."""
        recorder = self._run.recorder

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self._outside_depth:
                return original(*args, **kwargs)
            recorder.push_phase("forward")
            try:
                result = original(*args, **kwargs)
            except BaseException:
                recorder.pop_phase(True)
                raise
            recorder.pop_phase(False)
            return result

        return wrapper

    def _as_fetch(self, original: Any) -> Any:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self._skips_batches:
                # A resumed run's first fetch reads past the batches that were trained on.
                self._skips_batches = False
                with self._run.phase("startup"), self._watcher.muted():
                    return original(*args, **kwargs)
            if not self._watcher.fetch_begin():
                return original(*args, **kwargs)
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                self._watcher.fetch_end(error)
                raise
            self._watcher.fetch_end(None)
            return result

        return wrapper

    def _ending_on_failure(self, original: Any) -> Any:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                return original(*args, **kwargs)
            except BaseException as error:
                self._on_failure(error)
                raise

        return wrapper
