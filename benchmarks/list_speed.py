"""`stepscope list` on 1,000 runs of 1,000 steps, against reading their files."""

from __future__ import annotations

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from native import read_s
from ratios import show_ratio
from tiny_trainer import trainer, with_stepscope

RUNS, STEPS, ROUNDS = 1000, 1000, 9


def train(directory: Path) -> Path:
    """A real run, with a Trainer's hundreds of settings."""
    callbacks = with_stepscope()
    trainer(directory, callbacks, lambda: None, STEPS).train()
    return callbacks[0].run.directory


def list_s(program: Path, sweep: Path) -> float:
    start = time.perf_counter()
    subprocess.run([program, "list", sweep], stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def measure(program: Path, root: Path) -> None:
    original, sweep, cache = train(root / "original"), root / "sweep", root / "cache"
    os.environ["XDG_CACHE_HOME"] = str(cache)
    for number in range(RUNS):
        shutil.copytree(original, sweep / f"20260101-000000-{number:06x}")
    os.sync()
    rows = json.loads(subprocess.check_output([program, "list", sweep, "--json"]))
    assert [row["steps"] for row in rows] == [STEPS] * RUNS
    rounds = []
    for _ in range(ROUNDS):
        shutil.rmtree(cache)
        reading = sum(map(read_s, sweep.iterdir()))
        rounds.append((reading, list_s(program, sweep), list_s(program, sweep)))
    medians = [statistics.median(column) for column in zip(*rounds, strict=True)]
    mib = sum(path.stat().st_size for path in sweep.glob("*/*")) / 2**20
    print(f"{RUNS:,} runs x {STEPS:,} steps, {mib:.0f} MiB, read in {medians[0]:.3f} s")
    for column, name in ((1, "the first list"), (2, "a later list")):
        ratios = (each[column] / each[0] for each in rounds)
        show_ratio(f"{name} ({medians[column]:.3f} s), times that", ratios, at_most=3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=Path(sys.executable).with_name("stepscope"))
    with tempfile.TemporaryDirectory() as directory:
        measure(parser.parse_args().program, Path(directory))


if __name__ == "__main__":
    main()
