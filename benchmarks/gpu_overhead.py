"""What stepscope adds to a step on a GPU, for steps that the device limits and that the host does.

Stretches with and without it alternate in one process, each timed between two synchronisations.
"""

from __future__ import annotations

import argparse
import contextlib
import sys
import tempfile
import time

import torch
from paired import added_share

import stepscope

SIZES = {"host-bound": (256, 8), "device-bound": (4096, 2048)}  # The width, and the rows.


def stretch_ns(network: torch.nn.Module, batch: torch.Tensor, steps: int, *, measured: bool) -> int:
    optimizer = torch.optim.AdamW(network.parameters())
    with contextlib.ExitStack() as stack:
        if measured:
            directory = stack.enter_context(tempfile.TemporaryDirectory())
            run = stack.enter_context(stepscope.start(directory, scan_step=1, quiet=True))
            run.watch(network, optimizer)
        start = 0
        for step in range(-3, steps):
            if step == 0:
                torch.cuda.synchronize()
                start = time.perf_counter_ns()
            network(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()
        return time.perf_counter_ns() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=10)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--size", choices=SIZES, action="append")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("torch sees no CUDA device")
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    for name in options.size or SIZES:
        width, rows = SIZES[name]
        layers = (torch.nn.Linear(width, width, bias=False) for _ in range(16))
        network, batch = torch.nn.Sequential(*layers).cuda(), torch.randn(rows, width).cuda()
        times: dict[bool, list[int]] = {False: [], True: []}
        for pair in range(options.pairs):
            for measured in (pair % 2 == 0, pair % 2 == 1):
                times[measured].append(stretch_ns(network, batch, options.steps, measured=measured))
        share, low, high = added_share(times[False], times[True])
        step_ms = sum(times[False]) / options.pairs / options.steps / 1e6
        print(f"{name}: a step of {step_ms:.2f} ms takes {share:+.2%} ({low:+.2%} to {high:+.2%})")


if __name__ == "__main__":
    main()
