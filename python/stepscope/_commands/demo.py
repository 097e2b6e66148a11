"""`stepscope demo`: a real fine-tune that is over in under a minute."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from stepscope import _core
from stepscope._commands import Parser
from stepscope._extras import needs


def main(words: Sequence[str]) -> int:
    parser = Parser(
        prog="stepscope demo",
        description="Fine-tunes a model on Python's own documentation, and shows the run. By "
        "default the model is a small new Llama, and nothing is downloaded.",
    )
    parser.add_argument(
        "--model",
        metavar="NAME_OR_DIR",
        help="do a LoRA fine-tune of this pretrained causal model, such as distilbert/distilgpt2",
    )
    parser.add_argument("--steps", type=int, metavar="N", help="default: 60, or 12 with --model")
    parser.add_argument(
        "-o", "--output", default="runs/demo", metavar="DIR", help="default: %(default)s"
    )
    arguments = parser.parse_args(words)
    if arguments.steps is not None and arguments.steps < 1:
        parser.error("--steps must be 1 or more")

    with needs("demo"):
        from stepscope._commands.demo_training import fine_tune

        run = fine_tune(arguments.model, arguments.steps, arguments.output)
    if run is None:
        raise ValueError("nothing was recorded; unset STEPSCOPE_DISABLED")
    recorded = _core.RecordedRun([run])
    _, losses = recorded.series("loss", 0)
    print(f"\nThe loss went from {losses[0]:.2f} to {losses[-1]:.2f}.\n")
    print(recorded.summary_text(sys.stdout.fileno()))
    print(f"To see this again: stepscope show {arguments.output}")
    return 0
