"""What StepscopeCallback adds to a Trainer step of about 10 ms, with every default on."""

from __future__ import annotations

import argparse
import ctypes
import functools
import statistics
import tempfile
from collections.abc import Callable

import torch
from paired import added_share, step_times
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)


def train(take_turn: Callable[[], None], *, measured: bool) -> None:
    class TakeTurns(TrainerCallback):
        def on_step_end(self, *args: object, **kwargs: object) -> None:
            take_turn()

    torch.set_num_threads(1)
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    callbacks = [TakeTurns()]
    if measured:
        from stepscope.hf import StepscopeCallback

        callbacks.insert(0, StepscopeCallback(quiet=True))
    with tempfile.TemporaryDirectory() as directory:
        trainer = Trainer(
            model=LlamaForCausalLM(config),
            args=TrainingArguments(
                directory,
                max_steps=10**6,
                per_device_train_batch_size=4,
                logging_steps=10,
                save_strategy="no",
                use_cpu=True,
                disable_tqdm=True,
                report_to=[],
            ),
            train_dataset=[
                {"input_ids": row, "attention_mask": torch.ones_like(row), "labels": row}
                for row in torch.randint(256, (4096, 64))
            ],
            callbacks=callbacks,
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()


def keep_freed_memory() -> None:
    """glibc hands memory back and faults it in again by the luck of the heap's layout, which
    costs more than what is measured here. Without that, steps are faster and the share larger."""
    trim_threshold, mmap_threshold = -1, -3
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, 2**30)
    libc.mallopt(mmap_threshold, 2**25)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=120, help="in each launch")
    parser.add_argument("--launches", type=int, default=36)
    arguments = parser.parse_args()

    keep_freed_memory()
    workers = [functools.partial(train, measured=measured) for measured in (False, False, True)]
    launches = [
        step_times(workers, arguments.rounds, warm_up=12) for _ in range(arguments.launches)
    ]
    totals = [[sum(launch[worker]) for launch in launches] for worker in range(len(workers))]
    median = statistics.median(step for launch in launches for step in launch[0])
    print(
        f"Trainer step: median {median / 1e6:.1f} ms; {len(launches)} x {arguments.rounds} rounds"
    )
    for name, series in (("baseline again", totals[1]), ("StepscopeCallback", totals[2])):
        share, low, high = added_share(totals[0], series)
        print(f"  {name:<18} {share:+.2%}  (95%: {low:+.2%} to {high:+.2%})")


if __name__ == "__main__":
    main()
