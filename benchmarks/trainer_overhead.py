"""What StepscopeCallback adds to a Trainer step, with every default on, beside TraceML."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import socket
import sqlite3
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import loggers  # noqa: F401  It turns telemetry off.
from paired import added_share, step_times
from ratios import show, verdict
from tiny_trainer import SIZES, keep_freed_memory, trainer, with_stepscope

BASELINE, CONTROL, OURS, PEER = "baseline", "the baseline again", "stepscope", "TraceML"
TARGET_PERCENT = {10: 1.5, 100: 0.4}
WARM_UP_STEPS = 12


def with_traceml() -> list:
    from traceml_ai.integrations import huggingface

    huggingface.init()
    return [huggingface.TraceMLTrainerCallback()]


@contextlib.contextmanager
def traceml_aggregator() -> Iterator[None]:
    """TraceML's second process, on loopback. Its time is not counted against TraceML."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
    with tempfile.TemporaryDirectory() as logs:
        os.environ.update(
            TRACEML_AGGREGATOR_PORT=port,
            TRACEML_LOGS_DIR=logs,
            TRACEML_SESSION_ID="bench",
            TRACEML_ON_MISSING_AGGREGATOR="raise",
        )
        program = Path(sys.executable).with_name("traceml")
        command = [program, "serve", "--aggregator-port", port, "--logs-dir", logs]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen([*command, "--run-name", "bench"], **quiet) as process:
            try:
                yield
            finally:
                process.kill()
        (database,) = (p for p in Path(logs).rglob("telemetry") if p.is_file())
        with contextlib.closing(sqlite3.connect(database)) as connection:
            (steps,) = connection.execute("select count(*) from step_time_samples").fetchone()
        assert steps > 0, "TraceML recorded no step"


def train(tool: str, size: int, take_turn: Callable[[], None]) -> None:
    callbacks = {OURS: with_stepscope, PEER: with_traceml}.get(tool, list)()
    with tempfile.TemporaryDirectory() as directory:
        trainer(Path(directory), callbacks, take_turn, 10**6, size).train()


def launch(size: int, rounds: int, tools: list[str]) -> list[list[int]]:
    workers = [functools.partial(train, tool, size) for tool in tools]
    return step_times(workers, rounds, WARM_UP_STEPS)


def take_core(cores: list[int], claims: Path) -> None:
    for core in cores:
        with contextlib.suppress(FileExistsError):
            (claims / str(core)).mkdir()
            return os.sched_setaffinity(0, {core})
    return None


def measure(size: int, tools: list[str], launches: int, rounds: int, cores: list[int]) -> None:
    with (
        tempfile.TemporaryDirectory() as claims,
        ProcessPoolExecutor(len(cores), None, take_core, (cores, Path(claims))) as pool,
    ):
        results = list(pool.map(functools.partial(launch, size, rounds), [tools] * launches))
    totals = {tool: [sum(each[i]) for each in results] for i, tool in enumerate(tools)}
    median_ms = statistics.median(step for each in results for step in each[0]) / 1e6
    print(f"Added to a Trainer step of {median_ms:.1f} ms: {launches} launches of {rounds} rounds")
    shares = {tool: added_share(totals[BASELINE], totals[tool]) for tool in tools[1:]}
    for tool, (share, low, high) in shares.items():
        note = verdict(100 * share, at_most=TARGET_PERCENT[size]) if tool == OURS else ""
        show(tool, f"{share:+.2%} (95%: {low:+.2%} to {high:+.2%})", note)
    if PEER in shares:
        part = shares[OURS][0] / shares[PEER][0]
        show("stepscope's over TraceML's", f"{part:.2f}", verdict(part, at_most=0.5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step-ms", type=int, choices=SIZES, default=10)
    parser.add_argument("--rounds", type=int, default=96, help="in each launch")
    parser.add_argument("--launches", type=int, default=168)
    parser.add_argument("--cores", type=int, default=2, help="launches that run at once")
    parser.add_argument("--without-peer", action="store_true")
    options = parser.parse_args()

    keep_freed_memory()
    tools = [BASELINE, CONTROL, OURS] + ([] if options.without_peer else [PEER])
    cores = sorted(os.sched_getaffinity(0))[-options.cores :]
    with contextlib.nullcontext() if options.without_peer else traceml_aggregator():
        measure(options.step_ms, tools, options.launches, options.rounds, cores)


if __name__ == "__main__":
    main()
