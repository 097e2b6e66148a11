"""How often `stepscope compare --max-slowdown 5%` is right about real steps on this machine.

Each try trains one small Llama into three runs: two of the same job, and one whose steps are
stretched by a tenth. The runs take turns, so that they meet the same load.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

import stepscope

STRETCHES = {"base": 0.0, "same": 0.0, "slow": 0.1}


def make_step() -> Callable[[], None]:
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    model = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters())
    ids = torch.randint(256, (2, 32))

    def step() -> None:
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def record(directory: Path, step: Callable[[], None], steps: int, turn: int) -> None:
    with contextlib.ExitStack() as stack:
        runs = {name: stepscope.start(directory / name, quiet=True) for name in STRETCHES}
        for run in runs.values():
            stack.enter_context(run)
            stack.enter_context(run.phase("waiting"))
        for _ in range(steps // turn):
            for name, run in runs.items():
                for _ in range(turn):
                    with run.step():
                        begin = time.perf_counter()
                        step()
                        end = begin + (time.perf_counter() - begin) * (1 + STRETCHES[name])
                        while time.perf_counter() < end:
                            pass
                    stack.enter_context(run.phase("waiting"))


def passes(a: Path, b: Path) -> bool:
    program = Path(sys.executable).with_name("stepscope")
    result = subprocess.run([program, "compare", a, b, "--max-slowdown=5%"], capture_output=True)
    if result.returncode > 1:
        sys.exit(result.stderr.decode())
    return result.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tries", type=int, default=20)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--turn", type=int, default=1, help="steps before the next run's turn")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    step = make_step()
    passed = failed = 0
    for _ in range(arguments.tries):
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            record(directory, step, arguments.steps, arguments.turn)
            passed += passes(directory / "base", directory / "same")
            failed += not passes(directory / "base", directory / "slow")
    print(f"the same job passed {passed} of {arguments.tries} times")
    print(f"the job that is 10% slower failed {failed} of {arguments.tries} times")


if __name__ == "__main__":
    main()
