"""One real training job, with at most one fault planted in it. planted_faults.py runs it.

It writes what the fault cost, by its own clock, to `truth.json` in the given directory.
"""

from __future__ import annotations

import contextlib
import gc
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers

STEPS, ROWS, LENGTH = 60, 4, 64


class Fault:
    """`seconds` of delay at `place`, in the steps that `kind` selects."""

    def __init__(self, kind: str, place: str, seconds: float) -> None:
        self.kind, self.place, self.seconds = kind, place, seconds
        self.calls, self.cost_s = 0, 0.0
        self.heap = [[i] for i in range(1_500_000)] if kind == "collect" else []

    def delay_s(self) -> float:
        step = self.calls
        return self.seconds * {
            "periodic": step % 15 == 10,
            "collect": step % 10 == 9,
            "once": step == 33,
            "jump": step > 40,
            "drift": max(step - 30, 0) / 30,
        }.get(self.kind, 1)

    def at(self, place: str) -> None:
        if place != self.place:
            return
        self.calls += 1
        began = time.perf_counter()
        end = began + self.delay_s()
        while time.perf_counter() < end:
            if self.kind == "collect":
                gc.collect()
            elif self.kind == "spin":
                sum(range(10_000))
            else:
                time.sleep(max(end - time.perf_counter(), 0))
        self.cost_s += time.perf_counter() - began


def build(fault: Fault, width: int) -> tuple[Any, list[dict[str, torch.Tensor]], Any]:
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=512, num_attention_heads=4, **sizes)
    model = transformers.LlamaForCausalLM(config)
    model.model.norm.register_forward_hook(lambda *_: fault.at("forward"))
    rows = torch.randint(512, (STEPS * ROWS, LENGTH))

    def collate(examples: list[Any]) -> Any:
        fault.at("data")
        return torch.utils.data.default_collate(examples)

    return model, [{"input_ids": row, "labels": row} for row in rows], collate


def with_trainer(fault: Fault, width: int, directory: Path) -> None:
    class Callback(transformers.TrainerCallback):
        def on_optimizer_step(self, *_: Any, **__: Any) -> None:
            fault.at("other")

        def on_save(self, *_: Any, **__: Any) -> None:
            fault.at("checkpoint")

    model, data, collate = build(fault, width)
    arguments = transformers.TrainingArguments(
        str(directory / "output"),
        max_steps=STEPS,
        per_device_train_batch_size=ROWS,
        save_strategy="steps" if fault.place == "checkpoint" else "no",
        save_steps=20,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    transformers.Trainer(model, arguments, collate, data, callbacks=[Callback()]).train()


def with_lightning(fault: Fault, width: int, directory: Path) -> None:
    import lightning

    model, data, collate = build(fault, width)

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: Any) -> Any:
            return self.model(**batch).loss

        def on_train_batch_end(self, *_: Any) -> None:
            fault.at("other")

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters())

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        max_steps=STEPS, accelerator="cpu", default_root_dir=directory, **quiet
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(data, ROWS, collate_fn=collate))


def with_loop(fault: Fault, width: int, _: Path) -> None:
    model, data, collate = build(fault, width)
    optimizer = torch.optim.AdamW(model.parameters())
    step: Any = contextlib.nullcontext
    if sys.argv[-1] == "traceml":  # It finds a Trainer by itself, but not a plain loop.
        import traceml_ai

        traceml_ai.init()
        step = traceml_ai.trace_step
    for batch in torch.utils.data.DataLoader(data, ROWS, collate_fn=collate):
        with step(model):
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            fault.at("other")


def main() -> None:
    directory, loop, width, kind, place, seconds, _ = sys.argv[1:]
    torch.set_num_threads(1)
    fault = Fault(kind, place, float(seconds))
    loops = {"trainer": with_trainer, "lightning": with_lightning, "plain": with_loop}
    loops[loop](fault, int(width), Path(directory))
    Path(directory, "truth.json").write_text(json.dumps(fault.cost_s))


if __name__ == "__main__":
    main()
