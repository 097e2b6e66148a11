"""Counts what stepscope adds to a steady Trainer step. It takes seconds, and is for tuning.

Calls are counted with `sys.setprofile`, so they are the same in each run. Threads' wake-ups and CPU
time come from the kernel, for training and for a process that sleeps.
"""

from __future__ import annotations

import collections
import ctypes
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path
from types import FrameType

from ratios import show
from rivals import BASELINE, OURS, callbacks_of
from tiny_trainer import SHORT, trainer

import stepscope

WARM_UP, COUNTED, TIMED, IDLE_S = 20, 50, 150, 20
PACKAGE = os.path.dirname(stepscope.__file__)
STAND_IN = ctypes.CDLL(None) if hasattr(ctypes.CDLL(None), "fake_kernels") else None


def threads() -> collections.Counter[str]:
    """The CPU time and the turns on a core of each of stepscope's, so far."""
    found: collections.Counter[str] = collections.Counter()
    for task in Path("/proc/self/task").iterdir():
        if (name := (task / "comm").read_text().strip()).startswith("stepscope-"):
            ns, _, turns = map(int, (task / "schedstat").read_text().split())
            found.update({f"{name}, µs": ns // 1000, f"{name}, wake-ups": turns})
    return found


def device_calls() -> dict[str, int]:
    names = {"kernel launches": "kernels", "copies": "copies", "events recorded": "records"}
    return {n: getattr(STAND_IN, f"fake_{kind}")() for n, kind in names.items()} if STAND_IN else {}


def count(tool: str) -> list[dict[str, float]]:
    """For each step, for each second of training, and for each of sleep."""
    calls = collections.Counter({"Python frames of ours": 0})
    steps, marks = itertools.count(1), []

    def note(frame: FrameType, event: str, _: object) -> None:
        if event == "call":
            is_ours = frame.f_code.co_filename.startswith(PACKAGE)
            calls["Python frames of ours" if is_ours else "other Python frames"] += 1

    def after_step() -> None:
        if (step := next(steps)) == WARM_UP:
            calls.subtract(device_calls())
            sys.setprofile(note)
        elif step == WARM_UP + COUNTED:
            sys.setprofile(None)
            calls.update(device_calls())
            marks.append((time.monotonic(), threads()))
        elif step == WARM_UP + COUNTED + TIMED:
            marks.append((time.monotonic(), threads()))
            time.sleep(IDLE_S if tool == OURS else 0.01)
            marks.append((time.monotonic(), threads()))

    job = SHORT._replace(is_on_gpu=True, attention="eager") if STAND_IN else SHORT
    with tempfile.TemporaryDirectory() as directory:
        total = WARM_UP + COUNTED + TIMED
        trainer(Path(directory), callbacks_of(tool), after_step, total, job).train()
    return [{name: number / COUNTED for name, number in calls.items()}] + [
        {name: (after[name] - before[name]) / (end - begin) for name in after}
        for (begin, before), (end, after) in itertools.pairwise(marks)
    ]


def main() -> None:
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        plain, (calls, training, idle) = pool.apply(count, [BASELINE])[0], pool.apply(count, [OURS])
    print("Added to each steady step")
    for name, number in calls.items():
        show(name, f"{number - plain[name]:.1f}")
    print(f"In each second of training, and of {IDLE_S} s of sleep")
    for name in sorted(training):
        show(name, f"{training[name]:.1f}", f"{idle[name]:.1f}")


if __name__ == "__main__":
    main()
