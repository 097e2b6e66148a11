"""A run that records, from `start` to its true final status."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from typing import TYPE_CHECKING, Any

from stepscope import _core, _software
from stepscope._artifacts import location_of
from stepscope._config import clean_text, config_json
from stepscope._deferred import Deferred
from stepscope._exit import AtExit, is_interactive, status_of
from stepscope._guard import describe, guarded, warn
from stepscope._job import Job
from stepscope._options import Options, checked, is_disabled, resolve_options, whole_number
from stepscope._patches import Patches
from stepscope._run import Run
from stepscope._values import ValueLog, is_tensor

if TYPE_CHECKING:
    from collections.abc import Callable
    from pathlib import Path
    from types import TracebackType

    from stepscope._torch.watcher import Watcher
    from stepscope.trackers._senders import Senders

# Stands for "for ever", which the waiting calls do not take.
_LONGEST_WAIT_S = 1e6

_open_runs: list[RecordingRun] = []
before_start: list[Callable[[], None]] = []


def open_runs() -> list[RecordingRun]:
    """Those of this process, not a forked child's copies of its parent's."""
    return [run for run in _open_runs if run.recorder.active]


class _Block:
    """A `with` block that calls `enter`, and later `leave` with whether an exception ended it."""

    def __init__(self, enter: Any, leave: Any, *arguments: Any) -> None:
        self._enter, self._leave, self._arguments = enter, leave, arguments
        self._entered: list[bool] = []

    def __enter__(self) -> None:
        self._entered.append(self._enter(*self._arguments))

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._entered.pop():
            self._leave(kind is not None)


class RecordingRun(Run):
    def __init__(
        self,
        directory: str | os.PathLike[str],
        options: Options,
        *,
        config: Any = None,
        resume_from_step: int | None = None,
        run_id: str = "",
    ) -> None:
        for prepare in before_start:
            prepare()
        directory = os.path.expanduser(directory)
        self.job = job = Job(directory, resume_from_step, run_id)
        self.recorder = _core.Recorder(
            directory,
            config_json(config),
            resume_from_step,
            options.scan_step,
            options.finish_timeout_s,
            job.run_id,
            attempt=job.attempt,
            placement=(job.rank, job.local_rank, job.world_size),
            is_script=not is_interactive(),
            packages=_software.packages(),
            accelerators=_software.accelerators(),
        )
        job.begin(self.recorder)
        self.options = options
        self.deferred = Deferred(self.recorder)
        self.watcher: Watcher | None = None
        self._steps: _core.Recorder | _core.StepHooks = self.recorder
        self.patches = Patches()  # An adapter's, which come off when the run ends.
        self.after_end: list[Callable[[], None]] = []
        self.keep_if_untrained = True
        self.failed = False
        self.error_if_left_open: BaseException | None = None
        self._values = ValueLog(self.recorder, self.deferred)
        self._in_step = self._marks_steps = False
        # An instance attribute, so that a call reaches C++ with no Python frame between.
        self.log = self._values.native.log  # type: ignore[method-assign]
        self._artifacts = _core.ArtifactWriter(self.recorder, options.artifact_digests)
        self._timeout_s = min(options.finish_timeout_s, _LONGEST_WAIT_S)
        self._senders = self._start_senders() if options.trackers else None
        self._at_exit = AtExit(self)
        _open_runs.append(self)
        if "torch" in sys.modules:
            self._start_watcher()

    @property
    def directory(self) -> Path:
        return self.recorder.directory

    @property
    def is_measuring(self) -> bool:
        """Whether it takes steps and not only values."""
        return self._marks_steps or (self.watcher is not None and self.watcher.is_watching)

    @guarded("trackers")
    def _start_senders(self) -> Senders | None:
        from stepscope.trackers._senders import Senders

        return Senders(self.recorder, self.options, self._timeout_s, self.job.local_rank)

    @guarded("torch")
    def _start_watcher(self) -> Watcher | None:
        if self.watcher is None and self.recorder.active:
            from stepscope._torch.watcher import Watcher

            self.watcher = Watcher(self)
            self._steps = self.watcher.native
        return self.watcher

    def watch(self, model: Any, optimizer: Any = None) -> None:
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(model, torch.nn.Module):
            raise ValueError(
                f"cannot watch a {type(model).__name__}; pass the torch.nn.Module that is trained"
            )
        if optimizer is not None and not hasattr(optimizer, "param_groups"):
            raise ValueError(
                f"a {type(optimizer).__name__} is not an optimizer; pass one torch optimizer, "
                "or none and mark steps with run.step()"
            )
        self.recorder.claim_training_thread()
        if self.recorder.active and (watcher := self._start_watcher()) is not None:
            watcher.watch(model, optimizer)

    def phase(self, name: str) -> _Block:
        return _Block(self._enter_phase, self.recorder.pop_phase, name)

    def in_phase(self, name: str) -> Callable[[Any], Any]:
        """For `Patches.wrap`: makes a function's calls a phase."""

        def make_wrapper(original: Any) -> Any:
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                with self.phase(name):
                    return original(*args, **kwargs)

            return wrapper

        return make_wrapper

    @guarded("time.phases_s")
    def _enter_phase(self, name: str) -> bool:
        # Phases divide the training thread's time. Another thread's work runs beside it.
        if not self.recorder.is_training_thread():
            return False
        self.recorder.push_phase(clean_text(str(name)))
        return True

    def step(self) -> _Block:
        return _Block(self._enter_step, self._leave_step)

    def _enter_step(self) -> bool:
        if self._in_step:
            return False
        self._in_step = self._marks_steps = True
        self.begin_step()
        return True

    def _leave_step(self, by_exception: bool) -> None:
        self._in_step = False
        if by_exception:
            self.recorder.abandon_step()
        else:
            self.end_step()

    def begin_step(self) -> None:
        self.recorder.claim_training_thread()
        self._steps.begin_step()

    def end_step(self, number: int | None = None) -> None:
        """`number` is the framework's own count of steps."""
        self._steps.end_step(number)

    @guarded("tokens")
    def count_tokens(
        self,
        batch: Any = None,
        /,
        *,
        real: Any = None,
        slots: Any = None,
        supervised: Any = None,
        samples: Any = None,
    ) -> None:
        if not self.recorder.active:
            return
        if hasattr(batch, "__index__") and not getattr(batch, "ndim", 0):
            batch, real = None, batch
        counts = (samples, slots, real, supervised)
        if batch is None and not any(is_tensor(count) for count in counts):
            self.recorder.count_tokens(*(None if count is None else int(count) for count in counts))
        elif (watcher := self._start_watcher()) is not None:
            watcher.count_given(batch, counts)

    def log_artifact(self, path: str | os.PathLike[str], *, kind: str = "other") -> None:
        self._add_artifact(True, path, kind)

    def use_artifact(self, path: str | os.PathLike[str], *, kind: str = "other") -> None:
        self._add_artifact(False, path, kind)

    @guarded("artifacts")
    def _add_artifact(self, made: bool, path: str | os.PathLike[str], kind: str) -> None:
        if self.recorder.active:
            step = self.recorder.last_step
            self._artifacts.add(made, clean_text(str(kind)), location_of(path), step)

    def close(self) -> None:
        self.end(None)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.end(error)

    def end(self, error: BaseException | None) -> None:
        """Closes the run with the status that `error` means."""
        if not self.recorder.active:
            return
        self._at_exit.cancel()
        status = status_of(error)
        finished = status == _core.Status.finished
        self.failed = not finished
        _open_runs.remove(self)
        deadline = time.monotonic() + self._timeout_s
        is_discarded = finished and not self.keep_if_untrained and self.recorder.last_step == 0
        if is_discarded and self._senders is not None:
            self._senders.abandon()
        try:
            self._detach(finished)
        finally:
            # Digests must leave the trackers some of the time.
            self._artifacts.finish(self._timeout_s / (2 if self._senders else 1))
            written = self.recorder.close(
                status, "" if finished or error is None else describe(error)
            )
            self._values.native.release()
        if is_discarded:
            self.recorder.delete_files()
            written = False
        elif not written and not self.options.quiet and self.recorder.lost_records:
            # In place of the summary, since the log could not take the count.
            warn(f"{self.recorder.lost_records:,} records were lost.")
        if written and self.options.timing_log:
            self._append_timing(self.options.timing_log)
        if written and not self.options.quiet and self.recorder.rank == 0:
            self._print_brief()
        while written and self.after_end:
            self.after_end.pop(0)()
        if self._senders is not None:
            self._senders.finish(deadline)

    def _append_timing(self, path: str) -> None:
        try:
            _core.append_timing(self.recorder, path)
        except ValueError as error:
            warn(str(error))

    @guarded("close")
    def _detach(self, finished: bool) -> None:
        self.patches.remove()
        watcher, self.watcher = self.watcher, None
        if watcher is not None:
            watcher.close(finished=finished)
        # After a failure the device may never answer.
        self.deferred.deliver_ready(wait=finished)
        self.job.end(self.recorder, finished=finished)

    def _print_brief(self) -> None:
        # The directory may be gone, and stderr closed or unable to take the text.
        with contextlib.suppress(ValueError, OSError):
            print(
                _core.RecordedRun([self.directory]).brief_text(),
                end="",
                file=sys.stderr,
                flush=True,
            )


def start(
    directory: str | os.PathLike[str],
    *,
    config: Any = None,
    resume_from_step: int | None = None,
    **options: Any,
) -> Run:
    """Starts a run in `directory`, beside any that are there. Use it in a `with` block.

    `config` is kept with the run, without its secrets. `resume_from_step` continues an earlier run
    in the directory. docs/python.md lists the options. A wrong one raises ValueError.
    """
    resolved = resolve_options(options)
    if not isinstance(directory, (str, os.PathLike)):
        raise ValueError(f"the run's directory cannot be {directory!r}; give a path")
    if resume_from_step is not None:
        resume_from_step = checked(
            "resume_from_step",
            resume_from_step,
            lambda value: whole_number(value, 0),
            "the number of the last completed step",
        )
    if is_disabled():
        return Run()
    return RecordingRun(directory, resolved, config=config, resume_from_step=resume_from_step)
