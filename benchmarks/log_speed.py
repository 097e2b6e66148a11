"""`run.log` of ten floats beside its peers: in a tight loop, with pauses, and on the disk."""

from __future__ import annotations

import contextlib
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

from loggers import LOGGERS, NAMES, Log, Row, bytes_in, random_rows
from ratios import show, show_ratio, verdict

import stepscope

ROUNDS = 15
# Several times what our ring holds, so that the writer is part of the loop.
TIGHT_CALLS = {"stepscope": 100_000, "json + flush": 10_000}
TIGHT_CALLS_OF_OTHERS = 500
PAUSED_CALLS = 60
PAUSE_S = 0.01
OURS, JSON = "stepscope", "json + flush"


def tight_s(log: Log, rows: list[Row]) -> float:
    start = time.perf_counter()
    for row in rows:
        log(row)
    return (time.perf_counter() - start) / len(rows)


def paused_s(log: Log, rows: list[Row]) -> float:
    """The median call, when the caches have gone cold before it."""
    times = []
    for row in rows:
        time.sleep(PAUSE_S)
        start = time.perf_counter_ns()
        log(row)
        times.append(time.perf_counter_ns() - start)
    return statistics.median(times) / 1e9


def show_speeds(title: str, seconds: dict[str, list[float]], target: float) -> None:
    print(f"{title}: stepscope takes {statistics.median(seconds[OURS]) * 1e6:.2f} us a call")
    for name in list(LOGGERS)[1:]:
        show_ratio(
            f"times faster than {name} ({statistics.median(seconds[name]) * 1e6:.1f} us)",
            (theirs / ours for theirs, ours in zip(seconds[name], seconds[OURS], strict=True)),
            **({"at_least": target} if name == JSON else {}),
        )


def main(root: Path) -> None:
    tight, paused, calls = defaultdict(list), defaultdict(list), Counter()
    directories = {name: Path(tempfile.mkdtemp(dir=root)) for name in LOGGERS}
    with contextlib.ExitStack() as stack:
        logs = {name: stack.enter_context(LOGGERS[name](directories[name])) for name in LOGGERS}
        for _ in range(ROUNDS):
            empty_s = paused_s(lambda row: None, random_rows(PAUSED_CALLS))
            for name, log in logs.items():
                rows = random_rows(TIGHT_CALLS.get(name, TIGHT_CALLS_OF_OTHERS))
                paused[name].append(max(paused_s(log, rows[:PAUSED_CALLS]) - empty_s, 1e-9))
                tight[name].append(tight_s(log, rows))
                calls[name] += PAUSED_CALLS + len(rows)
                time.sleep(0.6)  # Its background work must not fall into the next one's turn.
    kept = len(stepscope.load(directories[OURS]).series(NAMES[0])[0])
    assert kept == calls[OURS], f"{calls[OURS] - kept} calls were lost"

    show_speeds("Ten floats in a tight loop", tight, target=20)
    show_speeds("Ten floats with 10 ms between calls, net of an empty call", paused, target=10)
    print("Bytes a point")
    for name, directory in directories.items():
        size = bytes_in(directory) / calls[name] / len(NAMES)
        show(name, f"{size:.1f}", verdict(size, at_most=10) if name == OURS else "")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
