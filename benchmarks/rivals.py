"""The columns of the overhead benchmarks: no tool, no tool again, stepscope and TraceML."""

from __future__ import annotations

import contextlib
import os
import socket
import sqlite3
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import loggers  # noqa: F401  It turns telemetry off.
from paired import added_share
from ratios import show, verdict
from tiny_trainer import with_stepscope

BASELINE, CONTROL, OURS, PEER = "baseline", "the baseline again", "stepscope", "TraceML"
TARGET_PART_OF_PEER = 0.2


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


def tools_with(*, peer: bool) -> list[str]:
    return [BASELINE, CONTROL, OURS] + ([PEER] if peer else [])


def callbacks_of(tool: str) -> list:
    return {OURS: with_stepscope, PEER: with_traceml}.get(tool, list)()


def show_shares(
    title: str,
    tools: list[str],
    launches: list[list[list[int]]],
    target_percent: float | None,
    steps_in_turn: int = 1,
    target_part: float | None = TARGET_PART_OF_PEER,
) -> None:
    """Each launch has the times of each tool's turns."""
    totals = {tool: [sum(each[i]) for each in launches] for i, tool in enumerate(tools)}
    step_ms = statistics.median(turn for each in launches for turn in each[0]) / steps_in_turn / 1e6
    rounds = len(launches[0][0])
    print(f"Added to {title} of {step_ms:.1f} ms: {len(launches)} launches of {rounds} rounds")
    shares = {tool: added_share(totals[BASELINE], totals[tool]) for tool in tools[1:]}
    for tool, (share, low, high) in shares.items():
        note = verdict(100 * share, at_most=target_percent) if tool == OURS else ""
        show(tool, f"{share:+.2%} (95%: {low:+.2%} to {high:+.2%})", note)
    if PEER in shares:
        part = shares[OURS][0] / shares[PEER][0]
        show("stepscope's over TraceML's", f"{part:.2f}", verdict(part, at_most=target_part))
