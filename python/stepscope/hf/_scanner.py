from __future__ import annotations

import inspect
import json
import os
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stepscope import _core
from stepscope._guard import guarded, warn
from stepscope._interrupts import raise_if_users
from stepscope.hf._callback import StepscopeCallback

if TYPE_CHECKING:
    from collections.abc import Callable

    from stepscope._recording import RecordingRun

_DEFAULT_STEP = 5
_HEADINGS = {"mem_data": "Memory", "time_data": "Time", "tps_data": "Tokens", "net_data": "Net"}


def _takes_three(function: Callable[..., Any]) -> bool:
    signature = inspect.signature(function)
    for count in (3, 2):
        try:
            signature.bind(*[None] * count)
        except TypeError:
            continue
        return count == 3
    raise ValueError("output_fmt must take (data, metadata) or (time_data, mem_data, metadata)")


def _as_text(scan: dict[str, Any]) -> str:
    lines = [
        f"ResourceScanner {heading} Data:  {scan[key]}\n" for key, heading in _HEADINGS.items()
    ]
    return "".join(lines) + (f"Scanner metadata:  {scan['metadata']}\n" if scan["metadata"] else "")


class Scanner(StepscopeCallback):
    """A replacement for HFResourceScanner's `Scanner`: the time and memory of one step.

    `output_fmt` is None to print, a path to write (JSON if it ends in .json, else text), or a
    function of `(data, metadata)` or of `(time_data, mem_data, metadata)`. The whole run is
    recorded too, as `StepscopeCallback` does.
    """

    _is_view = True

    def __init__(self, target_step: int = _DEFAULT_STEP, output_fmt: Any = None) -> None:
        if type(target_step) is not int or target_step < 0:
            warn(f"target_step cannot be {target_step!r}, so step {_DEFAULT_STEP} is scanned")
            target_step = _DEFAULT_STEP
        if callable(output_fmt):
            _takes_three(output_fmt)
        elif output_fmt is not None and not isinstance(output_fmt, (str, os.PathLike)):
            raise ValueError(
                f"output_fmt cannot be {output_fmt!r}; give None, a path or a function"
            )
        super().__init__(scan_step=os.environ.get("STEPSCOPE_SCAN_STEP", ()), quiet=True)
        self.target_step, self.output_fmt = target_step, output_fmt
        self.time_data: dict[str, Any] = {}
        self.mem_data: dict[str, Any] = {}
        self.tps_data: dict[str, Any] = {}
        self.net_data: dict[str, Any] = {}
        self.metadata: dict[str, Any] = {}
        self._early: Future[Any] | None = None
        self._delivered = False

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_early": None}

    def _joined(self, run: RecordingRun) -> None:
        self._early, self._delivered = None, run.recorder.rank != 0
        if run.recorder.rank == 0:
            run.recorder.keep_marks_of(self.target_step)
            run.after_end.append(self._finish)
            if run.watcher is not None:
                run.watcher.parallelism.keep_sizes_of_collectives()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        super().on_step_end(args, state, control, **kwargs)
        if self._delivered or self._run is None or state.global_step < self.target_step:
            return
        # The run's files are read, and ours is written, beside training and not in its way.
        if self._early is None:
            reader = ThreadPoolExecutor(max_workers=1, thread_name_prefix="stepscope-scan")
            self._early = reader.submit(self._read_and_save)
            reader.shutdown(wait=False)
        elif self._early.done():
            self._deliver(self._early.result())

    def _finish(self) -> None:
        if self._early is not None:
            self._early.result()
        # Again, since a checkpoint may have been saved after the scanned step.
        found = self._read_and_save()
        if found is None and not self._delivered:
            warn("the Scanner has nothing to report, because no step was completed")
        self._deliver(found)

    @guarded("scanner")
    def _read_and_save(self) -> tuple[int, dict[str, Any]] | None:
        found = None if self._run is None else _core.scan(self._run.recorder, self.target_step)
        if found is None:
            return None
        scan = json.loads(found[1])
        if "peft_trainable_params" in scan["metadata"]:
            scan["metadata"]["peft_trainable_params"] = tuple(
                scan["metadata"]["peft_trainable_params"]
            )
        if isinstance(self.output_fmt, (str, os.PathLike)):
            path = Path(self.output_fmt)
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(found[1] + "\n" if path.suffix == ".json" else _as_text(scan))
            except OSError as error:
                raise_if_users(error)
                warn(f"cannot write {path} ({error.strerror}), so the scan is printed")
                self.output_fmt, self._delivered = None, False
        return found[0], scan

    def _deliver(self, found: tuple[int, dict[str, Any]] | None) -> None:
        """Updates the attributes, and the first time, prints them or calls the user's function."""
        if found is None:
            return
        step, scan = found
        for name, values in scan.items():
            getattr(self, name).update(values)
        if self._delivered:
            return
        self._delivered = True
        if step != self.target_step:
            warn(f"step {self.target_step} did not run here, so the Scanner took step {step}")
        if self.output_fmt is None:
            sys.stdout.write(_as_text(scan))
        elif callable(self.output_fmt) and _takes_three(self.output_fmt):
            self.output_fmt(self.time_data, self.mem_data, self.metadata)
        elif callable(self.output_fmt):
            self.output_fmt({name: getattr(self, name) for name in _HEADINGS}, self.metadata)
