from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import TrainerCallback

from stepscope import _core
from stepscope._config import plain_config
from stepscope._guard import report
from stepscope._options import is_disabled, resolve_options
from stepscope._recording import RecordingRun
from stepscope._run import Run
from stepscope.hf import _compat
from stepscope.hf._trainer_hooks import TrainerHooks

if TYPE_CHECKING:
    from collections.abc import Mapping

_NOT_ENDED = "the Trainer stopped without ending its training"


def _is_scalar(value: Any) -> bool:
    """The Trainer's logs may also hold text and lists, which are no fault of the user's."""
    return isinstance(value, (float, int)) or getattr(value, "ndim", None) == 0


def _trainer_config(args: Any, model: Any) -> dict[str, Any]:
    found = {
        "training_args": args,
        "model_config": getattr(model, "config", None),
        "peft_config": getattr(model, "peft_config", None),
    }
    return {name: config for name, config in found.items() if config is not None}


class StepscopeCallback(TrainerCallback):  # type: ignore[misc]
    """Measures every step of a Trainer: `Trainer(..., callbacks=[StepscopeCallback()])`.

    It records into `directory`, by default `<output_dir>/_stepscope`, together with what the
    Trainer logs. `config` is kept beside the Trainer's own. The options are `stepscope.start`'s.
    """

    def __init__(
        self, directory: str | os.PathLike[str] | None = None, *, config: Any = None, **options: Any
    ) -> None:
        self._options = resolve_options(options)
        self._directory = None if directory is None else os.fspath(directory)
        self._config = plain_config(config)
        self._disabled = is_disabled()
        self._run: RecordingRun | None = None
        self._hooks: TrainerHooks | None = None
        self._train_call = 0
        self._failed = False

    @property
    def run(self) -> Run:
        """The current or last run, for your own `log` and `phase`. Before training it is a no-op."""
        return self._run or Run()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_run": None, "_hooks": None}

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._disabled:
            return
        self._end(RuntimeError(_NOT_ENDED))
        trainer, train_call = _compat.find_trainer(state)
        # auto_find_batch_size starts over inside the same call of train().
        retries = self._failed and args.auto_find_batch_size and train_call == self._train_call
        self._train_call, self._failed = train_call, False
        self._run = RecordingRun(
            self._directory or Path(args.output_dir) / _core.FRAMEWORK_FOLDER,
            self._options,
            config=_trainer_config(args, kwargs.get("model")) | self._config,
            resume_from_step=state.global_step or None,
            run_id=self._run.directory.name if retries and self._run else "",
        )
        self._run.error_if_left_open = RuntimeError(_NOT_ENDED)
        try:
            self._attach(self._run, trainer, kwargs.get("model"), kwargs.get("optimizer"))
        except Exception as error:
            report(self._run.recorder, "trainer", error)

    def _attach(self, run: RecordingRun, trainer: Any, model: Any, optimizer: Any) -> None:
        if (watcher := run.watcher) is None:
            return
        watcher.use_explicit_steps()
        if (reference := getattr(trainer, "ref_model", None)) is not None:
            watcher.count_memory_of(reference)
        watcher.watch(model, optimizer)
        if trainer is not None:
            self._hooks = TrainerHooks(trainer, run, watcher, self._end)

    def _end(self, error: BaseException | None) -> None:
        if self._run is None or not self._run.recorder.active:
            return
        hooks, self._hooks = self._hooks, None
        if hooks is not None:
            hooks.remove()
        self._failed = error is not None
        self._run.end(error)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._run is not None:
            self._run.end_step(state.global_step)

    def on_log(
        self, args: Any, state: Any, control: Any, logs: Mapping[str, Any] | None = None, **_: Any
    ) -> None:
        if self._run is not None and logs:
            numbers = {name: value for name, value in logs.items() if _is_scalar(value)}
            self._run.log(numbers, state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._end(None)
