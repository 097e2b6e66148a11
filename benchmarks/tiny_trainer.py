"""The Trainer job that the benchmarks measure: a small Llama on one thread."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)


class Job(NamedTuple):
    hidden: int = 64
    layers: int = 2
    length: int = 64  # Of a row. A batch has four.
    has_lora: bool = False  # On every linear layer: 14 trainable tensors for each of the model's.
    accumulation: int = 1
    ranks: int = 1
    is_on_gpu: bool = False
    attention: str = "sdpa"


SHORT, LONG = Job(), Job(hidden=192, layers=4, length=136)


def with_stepscope() -> list[TrainerCallback]:
    from stepscope.hf import StepscopeCallback

    return [StepscopeCallback(quiet=True)]


def trainer(
    directory: Path,
    callbacks: list[TrainerCallback],
    after_step: Callable[[], None],
    steps: int,
    job: Job = SHORT,
) -> Trainer:
    class AfterStep(TrainerCallback):
        def on_step_end(self, *args: object, **kwargs: object) -> None:
            after_step()

    torch.set_num_threads(1)
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=job.hidden,
        intermediate_size=2 * job.hidden,
        num_hidden_layers=job.layers,
        num_attention_heads=4,
        attn_implementation=job.attention,
    )
    model = LlamaForCausalLM(config)
    if job.has_lora:
        import peft

        adapter = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, adapter)
    made = Trainer(
        model=model,
        args=TrainingArguments(
            str(directory),
            max_steps=steps,
            per_device_train_batch_size=4,
            logging_steps=10,
            save_strategy="no",
            use_cpu=not job.is_on_gpu,
            gradient_accumulation_steps=job.accumulation,
            ddp_backend="gloo" if job.ranks > 1 else None,
            ddp_find_unused_parameters=False,
            disable_tqdm=True,
            report_to=[],
        ),
        train_dataset=[
            {"input_ids": row, "attention_mask": torch.ones_like(row), "labels": row}
            for row in torch.randint(256, (4096, job.length))
        ],
        callbacks=[*callbacks, AfterStep()],
    )
    made.remove_callback(PrinterCallback)
    return made


def keep_freed_memory() -> None:
    """glibc hands memory back and faults it in again by the luck of the heap's layout, which
    costs more than what is measured here. Without that, steps are faster and the share larger."""
    trim_threshold, mmap_threshold = -1, -3
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, 2**30)
    libc.mallopt(mmap_threshold, 2**25)
