"""Every key and value that release 0.1.0 gave for the stored runs is still given.

`tests/released/0.1.0` is what its program printed, with TZ=UTC. Never record it again: an
output may gain keys, and any other difference must be listed in CORRECTED.
"""

import csv
import json
import os

import pytest

from programs import ROOT, cli

FIXTURES = ROOT / "tests" / "fixtures"
RELEASED = ROOT / "tests" / "released" / "0.1.0"

CORRECTED = {
    "735 ms in checkpoint for each second of its 7 steps": (
        "9.00 s in checkpoint, and 12.2 s in its 7 steps"
    ),
}
ADDED_KEYS = {"steady.device_busy", "device_waits", "hotspots", "time.gc_s"}


def number_or_text(text):
    try:
        return float(text)
    except ValueError:
        return text


def read_table(text):
    rows = csv.DictReader(text.splitlines())
    return [{name: number_or_text(cell) for name, cell in row.items()} for row in rows]


def read_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def read_trace(text):
    """The format gives the order of events no meaning."""
    events = json.loads(text)["traceEvents"]
    return sorted(events, key=lambda e: (e["pid"], e.get("tid", 0), e.get("ts", -1), e["name"]))


def read_prometheus(text):
    lines = (line for line in text.splitlines() if not line.startswith("# HELP"))
    return {name: number_or_text(last) for name, last in (line.rsplit(" ", 1) for line in lines)}


READERS = {
    "show": json.loads,
    "compare": json.loads,
    "csv": read_table,
    "jsonl": read_json_lines,
    "timing": read_json_lines,
    "scanner": json.loads,
    "estimator": read_table,
    "perfetto": read_trace,
    "prometheus": read_prometheus,
}


def command(kind, run):
    others = {"show": ["show", run, "--json"]}
    others["compare"] = ["compare", run, FIXTURES / "version-1-device", "--json"]
    return others.get(kind, ["export", run, "--to", kind])


def assert_kept(released, present, where):
    if isinstance(released, dict):
        if "gaps" in released:  # A key that was added since may have a gap of its own.
            present["gaps"] = [gap for gap in present["gaps"] if gap["what"] not in ADDED_KEYS]
        for key, value in released.items():
            assert key in present, f"{where}/{key} is gone"
            assert_kept(value, present[key], f"{where}/{key}")
    elif isinstance(released, list):
        assert len(present) == len(released), where
        for index, (old, new) in enumerate(zip(released, present, strict=True)):
            assert_kept(old, new, f"{where}/{index}")
    elif isinstance(released, float):
        assert present == pytest.approx(released, rel=1e-9), where
    else:
        assert (present, type(present)) == (released, type(released)), where


@pytest.mark.parametrize("kind", READERS)
@pytest.mark.parametrize("run", ["version-1", "version-1-ranks", "version-1-device"])
def test_an_output_of_the_release_is_still_given(run, kind):
    released = (RELEASED / f"{run}.{kind}").read_text()
    for old, new in CORRECTED.items():
        released = released.replace(old, new)
    result = cli(*command(kind, FIXTURES / run), env=os.environ | {"TZ": "UTC"})
    assert result.returncode == 0, result.stderr
    assert_kept(READERS[kind](released), READERS[kind](result.stdout), kind)
