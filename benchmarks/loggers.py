"""Opens stepscope or a peer as a function that logs a dict. Nothing leaves the machine."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import random
from collections.abc import Callable, Iterator
from pathlib import Path

Row = dict[str, float]
Log = Callable[[Row], object]

os.environ.update(
    WANDB_MODE="offline",
    WANDB_SILENT="true",
    WANDB_ERROR_REPORTING="false",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    GRADIO_ANALYTICS_ENABLED="False",
    DO_NOT_TRACK="1",
)

NAMES = [f"metric_{i}" for i in range(10)]


def random_rows(count: int) -> list[Row]:
    distinct = [{name: random.random() for name in NAMES} for _ in range(100)]
    return list(itertools.islice(itertools.cycle(distinct), count))


def bytes_in(directory: Path) -> int:
    return sum(p.stat().st_size for p in directory.rglob("*") if p.is_file() and not p.is_symlink())


@contextlib.contextmanager
def with_stepscope(directory: Path) -> Iterator[Log]:
    import stepscope

    with stepscope.start(directory, quiet=True) as run:
        yield run.log


@contextlib.contextmanager
def with_json(directory: Path) -> Iterator[Log]:
    with (directory / "log.jsonl").open("w") as file:

        def log(row: Row) -> None:
            file.write(json.dumps(row) + "\n")
            file.flush()

        yield log


@contextlib.contextmanager
def with_trackio(directory: Path) -> Iterator[Log]:
    os.environ["TRACKIO_DIR"] = str(directory)
    import trackio

    with contextlib.redirect_stdout(None):
        run = trackio.init(project="bench")
    yield run.log
    with contextlib.redirect_stdout(None):
        trackio.finish()


@contextlib.contextmanager
def with_wandb(directory: Path) -> Iterator[Log]:
    for name in ("CACHE", "CONFIG", "DATA"):
        os.environ[f"WANDB_{name}_DIR"] = str(directory)
    import wandb

    # Its system monitor asks cloud hosts who they are.
    settings = wandb.Settings(
        x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True, console="off"
    )
    with wandb.init(dir=directory, settings=settings) as run:
        yield run.log
    wandb.teardown()


@contextlib.contextmanager
def with_tensorboard(directory: Path) -> Iterator[Log]:
    from torch.utils.tensorboard import SummaryWriter

    steps = itertools.count()

    def log(row: Row) -> None:
        step = next(steps)
        for name, value in row.items():
            writer.add_scalar(name, value, step)

    with SummaryWriter(directory) as writer:
        yield log


LOGGERS = {
    "stepscope": with_stepscope,
    "json + flush": with_json,
    "Trackio": with_trackio,
    "W&B, offline": with_wandb,
    "SummaryWriter": with_tensorboard,
}
