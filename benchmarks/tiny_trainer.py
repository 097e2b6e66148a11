"""The Trainer job that the benchmarks measure: a small Llama on one thread."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

# By the milliseconds that a step is meant to take: hidden size, layers, and tokens in a row.
SIZES = {10: (64, 2, 64), 100: (192, 4, 136)}


def with_stepscope() -> list[TrainerCallback]:
    from stepscope.hf import StepscopeCallback

    return [StepscopeCallback(quiet=True)]


def trainer(
    directory: Path,
    callbacks: list[TrainerCallback],
    after_step: Callable[[], None],
    steps: int,
    size: int = 10,
) -> Trainer:
    class AfterStep(TrainerCallback):
        def on_step_end(self, *args: object, **kwargs: object) -> None:
            after_step()

    torch.set_num_threads(1)
    torch.manual_seed(0)
    hidden, layers, length = SIZES[size]
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=hidden,
        intermediate_size=2 * hidden,
        num_hidden_layers=layers,
        num_attention_heads=4,
    )
    job = Trainer(
        model=LlamaForCausalLM(config),
        args=TrainingArguments(
            str(directory),
            max_steps=steps,
            per_device_train_batch_size=4,
            logging_steps=10,
            save_strategy="no",
            use_cpu=True,
            disable_tqdm=True,
            report_to=[],
        ),
        train_dataset=[
            {"input_ids": row, "attention_mask": torch.ones_like(row), "labels": row}
            for row in torch.randint(256, (4096, length))
        ],
        callbacks=[*callbacks, AfterStep()],
    )
    job.remove_callback(PrinterCallback)
    return job


def keep_freed_memory() -> None:
    """glibc hands memory back and faults it in again by the luck of the heap's layout, which
    costs more than what is measured here. Without that, steps are faster and the share larger."""
    trim_threshold, mmap_threshold = -1, -3
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, 2**30)
    libc.mallopt(mmap_threshold, 2**25)
