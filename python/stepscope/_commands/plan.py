"""`stepscope plan`: memory and time before training, from a model's configuration or a run."""

from __future__ import annotations

import argparse
import functools
import re
import sys
from collections.abc import Callable, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from stepscope import _core
from stepscope._commands import Parser
from stepscope._extras import needs
from stepscope._plan import from_run
from stepscope._plan.setup import Setup

_LARGEST_COUNT = 2**24
_LARGEST_SIZE = 2**50
_OTHER_NAMES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
    "fp32": "float32",
    "4bit": "nf4",
    "flash_attention_2": "flash",
    **from_run.OPTIMIZERS,
}


def _count(text: str) -> int:
    if not text.strip().isdecimal() or not 1 <= int(text) <= _LARGEST_COUNT:
        raise argparse.ArgumentTypeError(f"give a number from 1 to {_LARGEST_COUNT}, not {text!r}")
    return int(text)


def _size(text: str) -> int:
    # A bare 80G is left out: it is binary to Slurm and Docker, and decimal to Kubernetes.
    pattern = r"(\d{1,16}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(?:(i)b?|b)|b)"
    if match := re.fullmatch(pattern, text.strip().lower()):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix) + 1 if prefix else 0
        size = int(Decimal(number) * (1024 if binary else 1000) ** power)
        if 1 <= size <= _LARGEST_SIZE:
            return size
    raise argparse.ArgumentTypeError(f"give a size such as 80GiB or 500MB, not {text!r}")


def _choice(text: str) -> str:
    name = text.strip().lower().removeprefix("torch.").replace("-", "_")
    return _OTHER_NAMES.get(name, name)


def _parser() -> Parser:
    parser = Parser(
        prog="stepscope plan",
        description="Predicts the memory and the time of training a transformers model. It loads "
        "no weights and needs no GPU.",
        allow_abbrev=False,
    )
    add = parser.add_argument

    def choose(option: str, choices: str, purpose: str) -> None:
        add(option, type=_choice, choices=choices.split(), help=purpose)

    def switch(option: str, purpose: str) -> None:
        add(option, action=argparse.BooleanOptionalAction, help=purpose)

    add("--model", metavar="NAME_OR_DIR", help="only its config.json is read")
    add("--from", dest="run", metavar="RUN", help="start from a recorded run, and calibrate to it")
    add("--device", metavar="NAME", help="a GPU, as in h200, A100-80GB or 'RTX 4090'")
    add("--batch-size", type=_count, metavar="N", help="default: the largest that fits")
    add("--seq-len", type=_count, metavar="N", help="tokens in each row")
    add("--accumulation", type=_count, metavar="N", help="micro-batches in each step")
    add("--memory", type=_size, metavar="SIZE", help="what it must fit in; default: the GPU's")
    choose("--dtype", "float32 bfloat16 float16", "of the weights; default: float32")
    choose("--autocast", "bfloat16 float16 none", "mixed precision, as the Trainer's bf16 and fp16")
    choose("--quantize", "nf4 none", "keep the frozen linear layers in 4 bits")
    choose("--attention", "sdpa eager flash", "default: the model's")
    choose("--optimizer", "adamw adamw_foreach adamw_8bit adafactor sgd", "default: adamw")
    add("--lora-rank", type=_count, metavar="R", help="train only LoRA adapters of this rank")
    add("--lora-targets", metavar="A,B", help="module names, or all-linear; default: PEFT's")
    switch("--gradient-checkpointing", "recompute each layer in backward")
    switch("--fused-loss", "Liger's kernels, whose loss never holds all the logits")
    switch("--ddp", "add DDP's gradient buckets")
    add("--fsdp-shards", type=_count, metavar="N", help="shard over N devices")
    add("--json", action="store_true", help="print the prediction as JSON")
    return parser


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser = _parser()
    arguments = parser.parse_args(words)
    if (arguments.model is None) == (arguments.run is None):
        parser.error("give either --model or --from")
    if arguments.run is None and arguments.seq_len is None:
        parser.error("give --seq-len")
    if not (arguments.run or arguments.device or arguments.batch_size or arguments.memory):
        parser.error("give --batch-size, --memory or both")
    return arguments


def _changed(setup: Setup, arguments: argparse.Namespace) -> Setup:
    given: dict[str, Any] = {
        name: None if value == "none" and name in ("autocast", "quantize") else value
        for name, value in vars(arguments).items()
        if name in Setup._fields and value is not None
    }
    if given.get("model", "").startswith("~"):
        given["model"] = str(Path(given["model"]).expanduser())
    if given.get("fsdp_shards", 1) > 1:
        given.setdefault("ddp", False)
    return setup._replace(**given)


def _prepared(setup: Setup) -> tuple[Any, Callable[[int], _core.Rehearsal]]:
    """The model, and what rehearses it with a batch size."""
    capability = _core.Gpu(setup.device).capability if setup.device is not None else None
    setup.check(capability)
    with needs("plan"):
        from stepscope._plan.model import WeightlessModel
        from stepscope._plan.rehearsal import rehearse

        model = WeightlessModel(setup, capability)
    return model, functools.cache(functools.partial(rehearse, model))


def _calibrate(planner: _core.Planner, run: _core.Baseline, own: Setup, prepared: Any) -> None:
    @functools.cache  # The planner only borrows a rehearsal.
    def rehearse(batch_size: int) -> Any:
        model, rehearse_own = prepared(own)
        counts = (model.parameters, model.trainable_parameters)
        if counts != (run.parameters, run.trainable_parameters):
            raise from_run.refusal(
                run,
                f"it trained {run.trainable_parameters:,} of {run.parameters:,} parameters, and "
                f"its settings make that {counts[1]:,} of {counts[0]:,}",
            )
        return rehearse_own(batch_size)

    planner.calibrate(run, rehearse)


def main(words: Sequence[str]) -> int:
    arguments = _parse(words)
    run = None
    if arguments.run is not None:
        run = _core.Baseline(_core.RecordedRun([str(Path(arguments.run).expanduser())]))
    own = from_run.setup_of(run) if run else Setup()
    setup = _changed(own, arguments)
    gpu = _core.Gpu(setup.device) if setup.device is not None else None
    planner = _core.Planner(gpu, arguments.memory)
    model, rehearse = _prepared(setup)
    batch_size = arguments.batch_size or (run.batch_size if run else 0)
    if run:
        _calibrate(planner, run, own, (lambda _: (model, rehearse)) if setup == own else _prepared)
    largest = planner.find_largest_batch(rehearse, batch_size)
    batch_size = batch_size or largest or 1
    job = _core.Job(
        setup=model.describe(),
        parameters=model.parameters,
        trainable_parameters=model.trainable_parameters,
        batch_size=batch_size,
        seq_len=setup.seq_len,
        accumulation=setup.accumulation,
        communicates=setup.ddp or setup.fsdp_shards > 1,
        is_precision_new=(setup.compute_dtype, setup.quantize) != (own.compute_dtype, own.quantize),
    )
    plan = planner.plan(job, rehearse(batch_size))
    print(plan.json() if arguments.json else plan.text(1 if sys.stdout.isatty() else -1), end="")
    return 0
