"""Reading one series back from ten million points, beside parsing the same JSON Lines."""

from __future__ import annotations

import json
import statistics
import tempfile
import time
from pathlib import Path

from loggers import NAMES, random_rows, with_json, with_stepscope
from ratios import show_ratio

import stepscope

CALLS = 1_000_000
ROUNDS = 5


def main(directory: Path) -> None:
    with with_stepscope(directory) as ours, with_json(directory) as theirs:
        for row in random_rows(CALLS):
            ours(row)
            theirs(row)
    rounds = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        with (directory / "log.jsonl").open() as lines:
            parsed = [json.loads(line)[NAMES[3]] for line in lines]
        middle = time.perf_counter()
        _, values = stepscope.load(directory).series(NAMES[3])
        rounds.append((middle - start, time.perf_counter() - middle))
        assert list(values) == parsed
    json_s, ours_s = map(statistics.median, zip(*rounds, strict=True))
    print(f"One series from {CALLS * len(NAMES):,} points: {ours_s * 1000:.0f} ms")
    ratios = (theirs / ours for theirs, ours in rounds)
    show_ratio(f"times faster than JSON Lines ({json_s:.1f} s)", ratios, at_least=20)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
