"""What the commands make of a run as a whole: its times, its loose values, and its length."""

import csv
import io
import json
import os
import subprocess
import sys
import time

import pytest

import stepscope
from programs import PROGRAM, cli, gaps_of, run_script, shown

LONG_RUN_STEPS = 300_000


def train(run, clock, seconds):
    for each in seconds:
        with run.step():
            run.count_tokens(real=1000)
            clock.sleep(each)


def test_the_steady_rate_is_the_headline(tmp_path, clock, capfd):
    with stepscope.start(tmp_path) as run:
        train(run, clock, [100, 20, 5] + [0.5] * 18)
    summary = shown(tmp_path)
    steady = summary["steady"]
    assert (steady["steps"], steady["step_s"], steady["mfu"]) == (18, 0.5, None)
    assert steady["tokens_per_second"] == steady["tokens_per_second_per_device"] == 2000
    assert summary["tokens"]["per_second"] == pytest.approx(21_000 / 134)
    steps = summary["steps"]
    assert (steps["p95_s"], steps["max_s"], steps["percentile_error"]) == (20, 100, 0)
    assert "2,000 tokens/s steady" in capfd.readouterr().err
    assert "Steady: 2,000 tokens/s, 500 ms a step" in cli("show", tmp_path).stdout
    assert "after warm-up, at 2,000 tokens/s" in cli("compare", tmp_path, tmp_path).stdout
    cli("report", tmp_path, "-o", tmp_path / "page")
    assert "Steady tokens/s</span><b>2,000<" in (tmp_path / "page").read_text()


def test_a_run_without_steps_has_no_steady_figures(tmp_path):
    stepscope.start(tmp_path, quiet=True).close()
    summary = shown(tmp_path)
    assert summary["steady"]["step_s"] is summary["steps"]["p95_s"] is None
    assert "steady" in gaps_of(summary)


def test_elapsed_time_includes_the_waits_between_attempts(tmp_path):
    stepscope.start(tmp_path / "first", quiet=True).close()  # It would count from process start.
    began = time.time()
    for attempt in range(3):
        time.sleep(0.5 if attempt else 0)
        with stepscope.start(tmp_path / "run", quiet=True, resume_from_step=attempt or None) as run:
            with run.step():
                time.sleep(0.05)
            ended = time.time()
    times = shown(tmp_path / "run")["time"]
    assert times["elapsed_s"] - times["wall_s"] >= 1
    assert times["elapsed_s"] == pytest.approx(ended - began, abs=0.4)


def test_values_without_a_step_get_rows_of_their_own(tmp_path):
    with stepscope.start(tmp_path, quiet=True) as run:
        run.log({"eval_loss": 9.5})
        for number in range(1, 4):
            with run.step():
                run.log({"loss": number})
        run.log({"eval_loss": 2.5}, step=1)
        run.log({"loss": 7}, step=7)
    rows = [json.loads(line) for line in cli("export", tmp_path, "--to", "jsonl").stdout.split()]
    assert [(r["step"], r.get("loss"), r.get("eval_loss"), r["step_s"] is None) for r in rows] == [
        (0, 1, 9.5, True),
        (1, 2, 2.5, False),
        (2, 3, None, False),
        (3, None, None, False),
        (7, 7, None, True),
    ]
    table = csv.DictReader(io.StringIO(cli("export", tmp_path, "--to", "csv").stdout))
    assert [row["loss"] for row in table] == ["1", "2", "3", "", "7"]


@pytest.mark.parametrize(
    "words", [["report"], *(["export", "--to", to] for to in ("csv", "estimator", "prometheus"))]
)
def test_no_output_may_replace_a_file_of_the_run(tmp_path, words):
    with stepscope.start(tmp_path / "runs", quiet=True, config={"rate": 1}):
        (config,) = tmp_path.glob("runs/*/config-*.yaml")
        (log,) = tmp_path.glob("runs/*/*.steplog")
        (tmp_path / "soft").symlink_to(log)
        os.link(log, tmp_path / "hard")
        before = log.read_bytes()
        own = (log, log.with_suffix(".ring"), config, log.parent / "trackers" / "jsonl-rank0.json")
        for target in (*own, tmp_path / "soft", tmp_path / "hard"):
            result = cli(*words, tmp_path / "runs", "-o", target)
            assert (result.returncode, "a run's own record" in result.stderr) == (2, True)
        assert log.read_bytes().startswith(before)
    assert shown(tmp_path / "runs")["status"] == "finished"


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    """Its directory, and the MiB that closing it added to the process."""
    directory = tmp_path_factory.mktemp("long")
    source = """
        def peak_kib():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])

        run = stepscope.start(sys.argv[1])
        for number in range(int(sys.argv[2])):
            with run.step():
                run.count_tokens(real=7)
            run.log({"loss": number})
        before = peak_kib()
        run.close()
        print((peak_kib() - before) / 1024)
    """
    result = run_script(source, directory, LONG_RUN_STEPS)
    assert f"{LONG_RUN_STEPS:,} steps" in result.stderr
    return directory, float(result.stdout)


def test_the_closing_summary_of_a_long_run_takes_little_memory(long_run):
    directory, added_mib = long_run
    assert added_mib <= 16
    summary = shown(directory)
    assert summary["tokens"]["real"] == 7 * summary["steps"]["count"] == 7 * LONG_RUN_STEPS
    assert summary["steps"]["percentile_error"] == 0.001


@pytest.mark.parametrize(
    "command",
    [
        "show {run}",
        "compare {run} {run}",
        "report {run} -o /dev/null",
        *(f"export {{run}} --to {to}" for to in ("csv", "timing", "perfetto", "prometheus")),
    ],
)
def test_a_long_run_is_read_in_bounded_memory(long_run, command):
    # A child's peak starts at its parent's size, so a small process starts it.
    measure = (
        "import resource, subprocess, sys\n"
        "subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)\n"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)"
    )
    words = [word.format(run=long_run[0]) for word in command.split()]
    assert float(subprocess.check_output([sys.executable, "-c", measure, PROGRAM, *words])) < 48
