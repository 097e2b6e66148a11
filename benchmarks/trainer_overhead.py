"""What StepscopeCallback adds to a Trainer step, with every default on, beside TraceML."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import signal
import socket
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import paired
from rivals import PEER, callbacks_of, show_shares, tools_with, traceml_aggregator
from tiny_trainer import LONG, SHORT, Job, keep_freed_memory, trainer

WARM_UP_STEPS = 12


class Case(NamedTuple):
    title: str
    job: Job
    target_percent: float
    launches: int
    rounds: int
    has_peer: bool = False


CASES = {
    "short": Case("a Trainer step", SHORT, 1.0, 168, 96, has_peer=True),
    "long": Case("a Trainer step", LONG, 0.25, 72, 30),
    "lora": Case("a LoRA step, 504 trainable tensors,", Job(layers=36, has_lora=True), 1.0, 24, 18),
    "accumulation": Case("a step of 8 batches", Job(accumulation=8), 1.0, 40, 30),
    "gloo": Case("a step of two gloo ranks, together", Job(ranks=2), 1.0, 60, 72),
}


@contextlib.contextmanager
def as_one_of(ranks: int) -> Iterator[int]:
    """Forks the other ranks, which share this one's core. Gives the rank."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    rank = 0
    while len(paired.children) + 1 < ranks and rank == 0:
        paired.children.append(child := os.fork())
        rank = len(paired.children) if child == 0 else 0
    if ranks > 1:
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
        os.environ.update({name: str(value) for name, value in place.items()}, OMP_NUM_THREADS="1")
    try:
        yield rank
    finally:
        if rank > 0:
            os._exit(1)
        for child in paired.children:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def train(tool: str, job: Job, take_turn: Callable[[], None]) -> None:
    with tempfile.TemporaryDirectory() as directory, as_one_of(job.ranks) as rank:
        after_step = take_turn if rank == 0 else lambda: None
        trainer(Path(directory), callbacks_of(tool), after_step, 10**6, job).train()


def launch(case: Case, tools: list[str]) -> list[list[int]]:
    workers = [functools.partial(train, tool, case.job) for tool in tools]
    return paired.step_times(workers, case.rounds, WARM_UP_STEPS)


def take_core(cores: list[int], claims: Path) -> None:
    for core in cores:
        with contextlib.suppress(FileExistsError):
            (claims / str(core)).mkdir()
            return os.sched_setaffinity(0, {core})
    return None


def measure(case: Case, cores: list[int]) -> None:
    tools = tools_with(peer=case.has_peer)
    with (
        traceml_aggregator() if PEER in tools else contextlib.nullcontext(),
        tempfile.TemporaryDirectory() as claims,
        ProcessPoolExecutor(len(cores), None, take_core, (cores, Path(claims))) as pool,
    ):
        results = list(pool.map(functools.partial(launch, case), [tools] * case.launches))
    show_shares(case.title, tools, results, case.target_percent)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; default: all")
    parser.add_argument("--rounds", type=int, help="in each launch")
    parser.add_argument("--launches", type=int)
    parser.add_argument("--cores", type=int, default=2, help="launches that run at once")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)!r}")

    keep_freed_memory()
    cores = sorted(os.sched_getaffinity(0))[-options.cores :]
    for case in map(CASES.__getitem__, options.cases or CASES):
        launches, rounds = options.launches or case.launches, options.rounds or case.rounds
        measure(case._replace(launches=launches, rounds=rounds), cores)


if __name__ == "__main__":
    main()
