"""What stepscope takes besides step time: start-up, memory and disk. Each is a fresh process."""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from loggers import LOGGERS, bytes_in, random_rows
from ratios import show, show_ratio, verdict

ROUNDS = 9
LONG_RUN_STEPS = 10_000_000
TRAINER_STEPS = 1000
MIB = 2**20


def resident_bytes(key: str = "VmRSS") -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(key))


def open_logger(directory: Path, name: str) -> dict[str, float]:
    if name == "SummaryWriter":
        import torch  # noqa: F401  A training job has it anyway.
    rows = random_rows(5000)
    before, start = resident_bytes(), time.perf_counter()
    with LOGGERS[name](directory) as log:
        start_s = time.perf_counter() - start
        for row in rows:
            log(row)
        return {"start_s": start_s, "bytes": resident_bytes() - before}


def run_long(directory: Path) -> list[int]:
    """What was added after each tenth of the steps, and at most, up to the end of `close`."""
    before, added = resident_bytes(), []
    import stepscope

    with stepscope.start(directory) as run:
        for _ in range(10):
            for _ in range(LONG_RUN_STEPS // 10):
                with run.step():
                    run.count_tokens(real=100)
                run.log({"loss": 0.5})
            added.append(resident_bytes() - before)
    return [*added, max(*added, resident_bytes("VmHWM") - before)]


def run_trainer(directory: Path, tool: str) -> dict[str, float]:
    from tiny_trainer import keep_freed_memory, trainer, with_stepscope

    keep_freed_memory()
    resident = []
    callbacks = with_stepscope() if tool == "stepscope" else []
    job = trainer(directory, callbacks, lambda: resident.append(resident_bytes()), TRAINER_STEPS)
    job.args.logging_strategy = "no"  # So that the disk holds the built-in figures alone.
    job.train()
    return {"bytes": resident[-1], "disk_bytes": bytes_in(directory)}


def in_fresh_process(work: Callable[..., object], *arguments: str) -> dict | list:
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, __file__, work.__name__, directory, *arguments]
        output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return json.loads(output.splitlines()[-1])


def main() -> None:
    pair = ("stepscope", "W&B, offline")
    rounds = [[in_fresh_process(open_logger, name) for name in pair] for _ in range(ROUNDS)]
    ours_s, theirs_s = (statistics.median(r[i]["start_s"] for r in rounds) for i in range(2))
    print(f"Import and start: stepscope takes {ours_s * 1000:.0f} ms")
    ratios = (theirs["start_s"] / ours["start_s"] for ours, theirs in rounds)
    show_ratio(f"times faster than W&B ({theirs_s * 1000:.0f} ms)", ratios, at_least=20)

    print("MiB added to the process by 5,000 calls, without any helper process")
    for name in LOGGERS:
        show(name, f"{in_fresh_process(open_logger, name)['bytes'] / MIB:.1f}")

    print("MiB added by stepscope")
    *tenths, most = (size / MIB for size in in_fresh_process(run_long))
    show("after 1 and 10 million steps", f"{tenths[0]:.1f} and {tenths[-1]:.1f}")
    show("at most, with the run's end", f"{most:.1f}", verdict(most, at_most=16))
    jobs = [[in_fresh_process(run_trainer, tool) for tool in ("", "stepscope")] for _ in range(3)]
    added = ((ours["bytes"] - plain["bytes"]) / MIB for plain, ours in jobs)
    show_ratio(f"to a Trainer, after {TRAINER_STEPS:,} steps", added, at_most=16)
    print("Disk")
    sizes = (ours["disk_bytes"] / TRAINER_STEPS for _, ours in jobs)
    show_ratio("bytes a Trainer step, with config and scan", sizes, at_most=200)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        print(json.dumps(globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])))
