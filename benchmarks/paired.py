"""Compares processes step by step on one core, which cancels most of a noisy machine's drift.

Each worker takes one step when it is told to, and the order changes from round to round. Workers
share one core, so time that a background thread takes is somebody's waiting. To charge it to the
right worker, a step costs the CPU time of its whole process since that worker's last step.
"""

from __future__ import annotations

import itertools
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence


class Turns:
    """The worker's side: call `next` between steps."""

    def __init__(self) -> None:
        self._reply = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)
        self._cpu_ns = time.process_time_ns()

    def next(self) -> None:
        now = time.process_time_ns()
        print(now - self._cpu_ns, file=self._reply)
        self._cpu_ns = now
        if not sys.stdin.readline():
            sys.exit(0)


def step_times(commands: Sequence[Sequence[str]], rounds: int, warm_up: int) -> list[list[int]]:
    """The nanoseconds of each worker's steps, round by round."""
    workers = [
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
        )
        for command in commands
    ]
    for worker in workers:
        assert worker.stdout is not None
        worker.stdout.readline()
        for thread in os.listdir(f"/proc/{worker.pid}/task"):  # noqa: PTH208
            os.sched_setaffinity(int(thread), {max(os.sched_getaffinity(0))})
    times: list[list[int]] = [[] for _ in workers]
    orders = itertools.cycle(itertools.permutations(range(len(workers))))
    for order in itertools.islice(orders, warm_up + rounds):
        for index in order:
            worker = workers[index]
            assert worker.stdin is not None
            assert worker.stdout is not None
            worker.stdin.write("\n")
            times[index].append(int(worker.stdout.readline()))
    for worker in workers:
        worker.communicate()
    return [series[warm_up:] for series in times]


def added_share(baseline: Sequence[int], other: Sequence[int]) -> tuple[float, float, float]:
    """How much more time `other` took, and a 95% interval, from the total of each launch.

    Launches are resampled, not rounds: two processes that run the same code differ by up to half a
    percent for as long as they live.
    """
    launches = list(zip(baseline, other, strict=True))

    def share(chosen: Sequence[tuple[int, int]]) -> float:
        return sum(b for _, b in chosen) / sum(a for a, _ in chosen) - 1

    generator = random.Random(0)
    resampled = (share(generator.choices(launches, k=len(launches))) for _ in range(2000))
    cuts = statistics.quantiles(resampled, n=40)
    return share(launches), cuts[0], cuts[-1]
