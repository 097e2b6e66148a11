"""What a dead, silent or slow MLflow server does to a step of about 10 ms, and to memory.

Steps are timed on the wall clock, since waiting is what a tracker would add. Needs mlflow.
"""

from __future__ import annotations

import argparse
import functools
import http.server
import json
import multiprocessing
import os
import socket
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import torch
from paired import added_share, step_times
from tiny_trainer import keep_freed_memory
from transformers import LlamaConfig, LlamaForCausalLM

import stepscope

CORES = os.sched_getaffinity(0)
WARM_UP = 60


def slow_server(directory: str) -> http.server.HTTPServer:
    """Takes a second to say yes to anything."""
    run = {"info": {"run_id": "r", "artifact_uri": directory}}
    answer = json.dumps({"run": run, "experiment": {"experiment_id": "0"}}).encode()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            time.sleep(1)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(answer)

        do_GET = do_POST

    return http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)


def start(directory: str, port: int | None) -> stepscope.Run:
    trackers = [{"name": "mlflow", "tracking_uri": f"http://127.0.0.1:{port}"}] if port else []
    return stepscope.start(directory, trackers=trackers, finish_timeout_s=0.1, quiet=True)


def train(take_turn: Callable[[], None], *, port: int | None, result: Path) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes))
    optimizer = torch.optim.AdamW(model.parameters())
    ids = torch.randint(256, (4, 64))
    # Only the training thread is pinned: a sender that shared its core would slow every variant.
    pinned = os.sched_getaffinity(0)
    os.sched_setaffinity(0, CORES)
    times = []
    with start(str(result.parent), port) as run:
        os.sched_setaffinity(0, pinned)
        run.watch(model, optimizer)
        try:
            while True:
                take_turn()
                begin = time.perf_counter_ns()
                loss = model(input_ids=ids, labels=ids).loss
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                run.log({"loss": loss})
                times.append(time.perf_counter_ns() - begin)
        finally:
            result.write_text(str(int(statistics.median(times[WARM_UP:]))))


def compare_steps(ports: dict[str, int | None], directory: str, rounds: int, launches: int) -> None:
    results = [Path(directory, f"median{index}") for index in range(len(ports))]
    workers = [
        functools.partial(train, port=port, result=result)
        for port, result in zip(ports.values(), results, strict=True)
    ]
    medians = []
    for _ in range(launches):
        step_times(workers, rounds, WARM_UP)
        medians.append([int(result.read_text()) for result in results])
    baseline, *others = zip(*medians, strict=True)
    print(f"Median step: {statistics.mean(baseline) / 1e6:.1f} ms; {launches} x {rounds} rounds")
    for name, other in zip(list(ports)[1:], others, strict=True):
        share, low, high = added_share(baseline, other)
        print(f"  {name:<17} {share:+.2%}  (95%: {low:+.2%} to {high:+.2%})")


def watch_memory(name: str, port: int, directory: str) -> None:
    """Compares the process and its sender after 100,000 steps and after a million."""
    training = psutil.Process()
    others = set(training.children())
    with start(directory, port) as run:
        (sender,) = set(training.children()) - others
        readings = []
        for steps in (100_000, 900_000):
            for _ in range(steps):
                with run.step():
                    run.log({"loss": 1.0})
            time.sleep(15)
            rss = [process.memory_info().rss / 2**20 for process in (training, sender)]
            readings.append((*rss, sum(sender.cpu_times()[:2]), time.monotonic()))
    first, last = readings
    print(
        f"  {name:<17} training {first[0]:.1f} -> {last[0]:.1f} MiB, "
        f"sender {first[1]:.1f} -> {last[1]:.1f} MiB "
        f"and {(last[2] - first[2]) / (last[3] - first[3]):.1%} of a core"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=240, help="in each launch")
    parser.add_argument("--launches", type=int, default=15)
    arguments = parser.parse_args()
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", NO_PROXY="127.0.0.1")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Every run ends by saying that it is unsent.

    dead = socket.socket()
    dead.bind(("127.0.0.1", 0))
    silent = socket.create_server(("127.0.0.1", 0))
    with tempfile.TemporaryDirectory() as directory:
        slow = slow_server(directory)
        multiprocessing.get_context("fork").Process(target=slow.serve_forever, daemon=True).start()
        servers = {"dead": dead, "never answers": silent, "1 s a request": slow.socket}
        ports = {name: server.getsockname()[1] for name, server in servers.items()}
        keep_freed_memory()
        baselines = {"no tracker": None, "no tracker again": None}
        compare_steps(baselines | ports, directory, arguments.rounds, arguments.launches)
        print("Memory after 100,000 and 1,000,000 unsent steps:")
        for name, port in ports.items():
            watch_memory(name, port, directory)


if __name__ == "__main__":
    main()
