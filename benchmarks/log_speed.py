"""`run.log` of ten floats beside `json.dumps`, write and flush, in a tight loop."""

from __future__ import annotations

import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import stepscope

CALLS = 20_000
ROUNDS = 15


def seconds_per_call(
    log: Callable[[dict[str, float]], object], rows: list[dict[str, float]]
) -> float:
    start = time.perf_counter()
    for row in rows:
        log(row)
    return (time.perf_counter() - start) / len(rows)


def main() -> None:
    names = [f"metric_{i}" for i in range(10)]
    rows = [{name: random.random() for name in names} for _ in range(100)] * (CALLS // 100)
    with tempfile.TemporaryDirectory() as directory:
        lines = Path(directory, "log.jsonl")
        with lines.open("w") as file, stepscope.start(directory, quiet=True) as run:

            def log_json(row: dict[str, float]) -> None:
                file.write(json.dumps(row) + "\n")
                file.flush()

            pairs = [
                (seconds_per_call(log_json, rows), seconds_per_call(run.log, rows))
                for _ in range(ROUNDS)
            ]
        recorded = stepscope.load(directory)
        kept = len(recorded.series(names[0])[0])
        points = CALLS * ROUNDS * len(names)
        stored = sum(path.stat().st_size for path in recorded.directory.iterdir())
        ratios = sorted(peer / ours for peer, ours in pairs)
        print(f"Logging ten floats: {ROUNDS} rounds of {CALLS} calls; {kept} calls read back")
        for name, column, size in (
            ("json + flush", 0, lines.stat().st_size),
            ("run.log", 1, stored),
        ):
            median = statistics.median(pair[column] for pair in pairs)
            print(f"  {name:<13} {median * 1e6:6.2f} us a call, {size / points:4.1f} bytes a point")
        print(
            f"  {statistics.median(ratios):.0f} times faster ({ratios[0]:.0f} to {ratios[-1]:.0f})"
        )


if __name__ == "__main__":
    main()
