"""`stepscope plan`: peak memory before training, from a model's configuration alone."""

from __future__ import annotations

import argparse
import functools
import re
import sys
from collections.abc import Sequence
from decimal import Decimal

from stepscope import _core
from stepscope._commands import Parser
from stepscope._extras import needs

_LARGEST_COUNT = 2**24
_LARGEST_SIZE = 2**50


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= _LARGEST_COUNT:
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


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser = Parser(
        prog="stepscope plan",
        description="Predicts the peak memory of training a transformers model, by category. It "
        "loads no weights and needs no GPU.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--model", required=True, metavar="NAME_OR_DIR", help="only its config.json is read")
    add("--batch-size", type=_count, metavar="N", help="default: the largest that fits --memory")
    add("--seq-len", type=_count, required=True, metavar="N", help="tokens in each row")
    add("--memory", type=_size, metavar="SIZE", help="find the largest batch size, as in 80GiB")
    add(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        default="float32",
        help="of the weights; default: %(default)s",
    )
    add(
        "--optimizer",
        choices=("adamw", "adafactor", "sgd"),
        default="adamw",
        help="default: %(default)s",
    )
    add("--lora-rank", type=_count, metavar="R", help="train only LoRA adapters of this rank")
    add("--lora-targets", metavar="A,B", help="module names, or all-linear; default: PEFT's")
    add("--gradient-checkpointing", action="store_true", help="recompute each layer in backward")
    add("--fsdp-shards", type=_count, default=1, metavar="N", help="shard over N devices")
    add("--json", action="store_true", help="print the prediction as JSON")
    arguments = parser.parse_args(words)
    if arguments.batch_size is None and arguments.memory is None:
        parser.error("give --batch-size, --memory or both")
    if arguments.lora_targets is not None and arguments.lora_rank is None:
        parser.error("--lora-targets needs --lora-rank")
    return arguments


def main(words: Sequence[str]) -> int:
    arguments = _parse(words)
    with needs("plan"):
        from stepscope._plan.model import Setup, WeightlessModel
        from stepscope._plan.rehearsal import rehearse

        setup = Setup(*(getattr(arguments, field) for field in Setup._fields))
        model = WeightlessModel(setup)

    forecast = functools.cache(functools.partial(rehearse, model))
    largest = None
    if arguments.memory is not None:
        largest = _core.largest_batch_size(arguments.memory, lambda n: forecast(n).peak_bytes)
    batch_size = arguments.batch_size or largest or 1
    parameters = list(model.module.parameters())
    plan = _core.Plan(
        setup=model.describe(),
        parameters=sum(p.numel() for p in parameters),
        trainable_parameters=sum(p.numel() for p in parameters if p.requires_grad),
        batch_size=batch_size,
        seq_len=setup.seq_len,
        shards=setup.fsdp_shards,
        forecast=forecast(batch_size),
        limit_bytes=arguments.memory,
        max_batch_size=largest,
    )
    print(plan.json() if arguments.json else plan.text(1 if sys.stdout.isatty() else -1), end="")
    return 0
