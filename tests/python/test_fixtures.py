"""Runs stored by earlier releases. These files are never changed or recorded again."""

import pytest

import stepscope
from programs import ROOT, cli, shown

VERSION_1 = ROOT / "tests" / "fixtures" / "version-1"


def test_a_version_1_run_opens_whole():
    """A 100 x 100 float32 weight under AdamW, on batches of 2 x 8 with 11 real tokens.

    It was killed in step 4, with its last records in the ring, and resumed from step 2 under
    `stepscope run`.
    """
    summary = shown(VERSION_1)
    assert [(a["status"], a["first_step"], a["last_step"]) for a in summary["attempts"]] == [
        ("killed", 1, 3),
        ("finished", 3, 6),
    ]
    ended = summary["attempts"][0]["ended_in"]
    assert (ended["step"], ended["phase"], ended["batch_shape"]) == (4, "forward", [2, 8])
    counts = {"count": 7, "redone": 1, "skipped": 0, "median_s": 1.75}
    assert summary["steps"].items() >= counts.items()
    assert [summary["tokens"][key] for key in ("slots", "real", "supervised")] == [112, 77, 77]
    phases = {name: seconds for name, seconds in summary["time"]["phases_s"].items() if seconds}
    assert phases == pytest.approx(
        {
            "startup": 4,
            "forward": 3.5,
            "backward": 7,
            "other": 1.75,
            "checkpoint": 9,
            "données": 0.875,
        }
    )
    assert summary["time"]["launch_s"] > 0
    most = summary["memory"]["max_bytes"]
    assert (most["parameters"], most["gradients"], most["optimizer"]) == (40_000, 40_000, 80_004)
    assert (
        sum(summary["memory"]["at_peak_bytes"].values())
        == summary["memory"]["peak_bytes"]
        > 160_004
    )
    assert summary["memory"]["largest"][0]["bytes"] == 40_000
    assert summary["config"] == {"rate": 0.001, "hub": {"token": "[redacted]"}}
    assert summary["environment"]["packages"]["stepscope"] == "0.1.0"
    assert not [gap for gap in summary["gaps"] if gap["what"].startswith("records")]

    steps, values = stepscope.load(VERSION_1).series("loss")
    assert list(steps) == [1, 2, 3, 3, 4, 5, 6]
    assert list(values) == [1 / step for step in steps]
    assert '"tokens":16' in cli("export", VERSION_1, "--to", "scanner").stdout


def test_a_version_1_run_of_two_ranks_opens_whole():
    """Four steps of DDP on 278,528 weights, with 100 and 300 tokens a step and peak_flops=1e11."""
    summary = shown(VERSION_1.with_name("version-1-ranks"))
    assert [rank["tokens"]["real"] for rank in summary["ranks"]] == [400, 1200]
    reduced = {"op": "all_reduce", "dtype": "float32", "calls": 7, "bytes": 4 * 4 * 278_528}
    assert summary["collectives"][0] == reduced
    assert summary["time"]["exposed_communication_s"] == pytest.approx(0.02144, rel=0.01)
    assert summary["flops"]["total"] == 6 * 270_336 * 1600
    assert summary["flops"]["mfu"] == pytest.approx(summary["flops"]["per_second"] / 2e11)
    assert not [gap for gap in summary["gaps"] if gap["what"].startswith("records")]


def test_a_version_1_run_on_a_device_opens_whole():
    """Ten steps of test_devices.py's job on its fake device."""
    summary = shown(VERSION_1.with_name("version-1-device"))
    assert summary["time"]["device_phases_s"]["backward"] == pytest.approx(0.5)
    memory, device = summary["memory"], summary["ranks"][0]["device"]
    assert (memory["device"], memory["peak_bytes"], memory["reserved_bytes"]) == (
        "cuda:0",
        5120,
        5120,
    )
    assert (device["power_w"], device["memory_bytes"]["other_processes"]) == (100, 3 * 2**30)
    assert not [gap for gap in summary["gaps"] if gap["what"].startswith("records")]


def test_a_version_1_run_with_a_name_stacks_and_a_profile():
    """Each of 20 steps slept for 0.1 s in a phase of the user's, and step 3 was profiled."""
    summary = shown(VERSION_1.with_name("version-1-stacks"))
    assert (summary["name"], summary["steps"]["count"]) == ("stacks", 20)
    assert summary["time"]["phases_s"]["retrieve"] == pytest.approx(2, rel=0.01)
    spot = summary["hotspots"][0]
    assert (spot["function"], spot["line"], spot["phase"]) == ("read_batch", 4, "retrieve")
    assert spot["seconds"] == pytest.approx(2, rel=0.01)
    assert [(p["step"], p["launches"]) for p in summary["profiles"]] == [(3, 212)]
