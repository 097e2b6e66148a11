"""The jobs that were measured on an H200, and how to ask `plan` for one."""

import contextlib
import io
import json
from pathlib import Path

from programs import strict_json
from stepscope._commands import plan as plan_command

H200 = Path(__file__).parents[1] / "fixtures" / "h200"
MEASURED = {
    job["case"]: job for job in map(json.loads, (H200 / "measured.jsonl").read_text().splitlines())
}


def plan(*words):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert plan_command.main([*map(str, words), "--json"]) == 0
    return strict_json(printed.getvalue())


def plan_of(job):
    """`job` is a row of measured.jsonl."""
    words = ["--model", H200 / "models" / job["model"], "--autocast", job["autocast"]]
    words += ["--dtype", job["weights"]]
    for name in ("device", "batch_size", "seq_len", "attention", "optimizer", "accumulation"):
        words += ["--" + name.replace("_", "-"), job[name]]
    if job["lora_rank"]:
        words += ["--lora-rank", job["lora_rank"], "--lora-targets", "all-linear"]
    switches = {
        "four_bit": "--quantize=nf4",
        "checkpointing": "--gradient-checkpointing",
        "liger": "--fused-loss",
    }
    return plan(*words, *(switch for name, switch in switches.items() if job[name]))


def errors_of(predicted, job):
    """How far off each figure is, as a share of the measured one."""
    measured = job | {"device_s": job.get("busy_s")}
    names = ("peak_bytes", "reserved_bytes", "device_s", "step_s", "launches")
    errors = {name: predicted[name] / measured[name] - 1 for name in names if measured.get(name)}
    print(job["case"], *(f"{name} {error:+.1%}" for name, error in errors.items()), sep=" | ")
    return errors
