"""The cost of a phase mark, of `show` on a large job, and of each command on a long run."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from ratios import show, show_ratio, verdict

ROUNDS = 5
RANKS, STEPS = 1024, 10_000
LONG_RUN_STEPS = (1_000_000, 10_000_000)
FORMATS = ("csv", "jsonl", "timing", "scanner", "estimator", "perfetto", "prometheus")


class Showing(NamedTuple):
    read_s: float
    wall_s: float
    cpu_s: float
    peak_mib: float


def phase_mark(programs: Path, directory: Path) -> None:
    lines = subprocess.check_output([programs / "phase_mark", directory], text=True).splitlines()
    clock_ns, mark_ns = zip(*(map(float, line.split()) for line in lines), strict=True)
    print(f"A phase mark from C++: {statistics.median(mark_ns):.0f} ns")
    ratios = (mark / clock for mark, clock in zip(mark_ns, clock_ns, strict=True))
    show_ratio(f"times reading the clock ({statistics.median(clock_ns):.0f} ns)", ratios, at_most=2)


def read_s(directory: Path) -> float:
    buffer, start = bytearray(2**17), time.perf_counter()
    for path in directory.iterdir():
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    return time.perf_counter() - start


def show_once(directory: Path) -> Showing:
    return Showing(read_s(directory), *measure_once("show", directory))


def large_job(programs: Path, root: Path) -> None:
    sizes = [(RANKS, STEPS), (RANKS // 10, STEPS), (RANKS, STEPS // 10)]
    jobs = {size: root / "{}x{}".format(*size) for size in sizes}
    for (ranks, steps), directory in jobs.items():
        subprocess.run([programs / "simulate_job", directory, str(ranks), str(steps)], check=True)
        program = Path(sys.executable).with_name("stepscope")
        summary = json.loads(subprocess.check_output([program, "show", directory, "--json"]))
        assert summary["tokens"]["slots"] == ranks * steps * 8192
    os.sync()
    rounds = [{size: show_once(job) for size, job in jobs.items()} for _ in range(ROUNDS)]
    whole = [each[sizes[0]] for each in rounds]
    median = Showing(*map(statistics.median, zip(*whole, strict=True)))
    gib = sum(path.stat().st_size for path in jobs[sizes[0]].iterdir()) / 2**30
    print(f"show on {RANKS:,} ranks x {STEPS:,} steps, {gib:.1f} GiB: {median.wall_s:.2f} s")
    name = f"times reading the cached files ({median.read_s:.2f} s)"
    show_ratio(name, (each.wall_s / each.read_s for each in whole), at_most=10)
    show_ratio("the same, in CPU time", (each.cpu_s / each.read_s for each in whole))
    show("MiB", f"{median.peak_mib:.0f}", verdict(median.peak_mib, at_most=256))
    for ranks, steps in sizes[1:]:
        ratios = (each[sizes[0]].wall_s / each[ranks, steps].wall_s for each in rounds)
        show_ratio(f"times {ranks:,} ranks x {steps:,} steps", ratios)


def measure_once(*words: str | Path) -> tuple[float, float, float]:
    """Seconds, CPU seconds and peak MiB. A child's peak starts at the size of this process."""
    program, start = Path(sys.executable).with_name("stepscope"), time.perf_counter()
    with subprocess.Popen([program, *words], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def long_run(programs: Path, root: Path) -> None:
    run, events = root / "run", root / "tensorboard"
    (events / "run").mkdir(parents=True)
    (events / "run" / "events.out.tfevents.stepscope").symlink_to(os.devnull)
    commands: dict[str, list[str | Path]] = {
        "show": ["show", run],
        "report": ["report", run, "-o", os.devnull],
        "compare": ["compare", run, run],
        **{f"export --to {to}": ["export", run, "--to", to] for to in FORMATS},
        "export --to tensorboard": ["export", run, "--to", "tensorboard", "-o", events],
    }
    for steps in LONG_RUN_STEPS:
        subprocess.run([programs / "simulate_job", run, "1", str(steps)], check=True)
        print(f"One rank, {steps:,} steps")
        for name, words in commands.items():
            seconds, _, mib = measure_once(*words)
            show(name, f"{mib:.0f} MiB, {seconds:.2f} s", verdict(mib, at_most=64))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the build directory's benchmarks/")
    programs = parser.parse_args().programs
    for measure in (phase_mark, large_job, long_run):
        with tempfile.TemporaryDirectory() as directory:
            measure(programs, Path(directory))


if __name__ == "__main__":
    main()
