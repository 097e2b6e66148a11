"""Plants faults in real jobs, and prints what stepscope and TraceML say of each.

A fault counts as found if stepscope's first finding is of the expected kind, and its cost is within
20% of what the job itself timed. Run it on an idle machine.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import stepscope

JOB = Path(__file__).with_name("planted_job.py")
PROGRAMS = Path(sys.executable).parent


class Case(NamedTuple):
    loop: str
    expected: str | None = None
    kind: str = "none"
    place: str = "nowhere"
    seconds: float = 0
    width: int = 128


FAULTS = [
    Case("trainer", "slow_code", "sleep", "other", 0.15),
    Case("trainer", "slow_code", "spin", "other", 0.03),
    Case("trainer", "slow_code", "sleep", "forward", 0.08),
    Case("trainer", "data_bound", "sleep", "data", 0.1),
    Case("trainer", "stalls", "periodic", "other", 2),
    Case("trainer", "slowdown", "jump", "forward", 0.08),
    Case("trainer", "gc_heavy", "collect", "other", 0.3),
    Case("trainer", "checkpoint_heavy", "sleep", "checkpoint", 1),
    Case("lightning", "slow_code", "sleep", "other", 0.05),
    Case("lightning", "slow_code", "spin", "forward", 0.1),
    Case("lightning", "data_bound", "spin", "data", 0.03),
    Case("lightning", "stalls", "periodic", "data", 0.5),
    Case("lightning", "stalls", "once", "forward", 3),
    Case("lightning", "slowdown", "drift", "other", 0.12),
    Case("plain", "slow_code", "spin", "other", 0.1),
    Case("plain", "data_bound", "sleep", "data", 0.02),
    Case("plain", "stalls", "once", "other", 1),
    Case("plain", "stalls", "periodic", "forward", 0.3),
    Case("plain", "slowdown", "jump", "data", 0.1),
    Case("plain", "slowdown", "drift", "forward", 0.1),
    Case("plain", "gc_heavy", "collect", "other", 0.6),
]
HEALTHY = [
    *(Case(loop, width=w) for loop in ("trainer", "lightning", "plain") for w in (64, 128, 256)),
    Case("plain", width=384),
]


def launch(case: Case, tool: str, directory: str) -> None:
    job = [JOB, directory, case.loop, case.width, case.kind, case.place, case.seconds, tool]
    if tool == "stepscope":
        words = [
            PROGRAMS / tool,
            "run",
            "--output",
            f"{directory}/runs",
            "--",
            sys.executable,
            *job,
        ]
    else:
        loopback = ["--master-addr", "127.0.0.1", "--aggregator-bind-host", "127.0.0.1"]
        words = [
            PROGRAMS / tool,
            "run",
            job[0],
            *loopback,
            "--logs-dir",
            directory,
            "--args",
            *job[1:],
        ]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(
        list(map(str, words)),
        env=os.environ | offline,
        cwd=directory,
        capture_output=True,
        check=True,
    )


def ours(case: Case) -> tuple[dict[str, Any] | None, float]:
    """The first finding, and the fault's true cost."""
    with tempfile.TemporaryDirectory() as directory:
        launch(case, "stepscope", directory)
        findings = stepscope.load(f"{directory}/runs").summary()["findings"]
        return next(iter(findings), None), json.loads(Path(directory, "truth.json").read_text())


def theirs(case: Case) -> str:
    with tempfile.TemporaryDirectory() as directory:
        launch(case, "traceml", directory)
        (summary,) = Path(directory).rglob("final_summary.txt")
        return summary.read_text().partition("Verdict:")[2].partition("|")[0].strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--without-peer", action="store_true")
    with_peer = not parser.parse_args().without_peer
    right = dict.fromkeys((True, False), 0)
    print(
        "| Loop | Fault | First finding | Cost against the truth | TraceML |\n|---|---|---|---|---|"
    )
    for case in FAULTS + HEALTHY:
        finding, true_s = ours(case)
        kind, error = finding["kind"] if finding else None, None
        if finding and true_s:
            error = (finding["cost_s"] or 0) / true_s - 1
        right[case in FAULTS] += kind == case.expected and abs(error or 0) <= 0.2
        fault = f"{case.kind} {case.seconds} s in {case.place}" if true_s else f"width {case.width}"
        cells = [case.loop, fault, kind or "none", "" if error is None else f"{error:+.0%}"]
        print("|", " | ".join([*cells, theirs(case) if with_peer else ""]), "|", flush=True)
    print(f"\n{right[True]} of {len(FAULTS)} faults found", end="; ")
    print(f"{right[False]} of {len(HEALTHY)} healthy jobs have no finding")


if __name__ == "__main__":
    main()
