"""Sending, with the trackers that need no package. tests/trackers has the others."""

import json
import os
import pty
import signal
import subprocess
import sys
import textwrap

import pytest

import sending
import stepscope
import tiny
from programs import PROGRAM, cli, gaps_of, run_script, script_command, shown
from sending import eventually, lines_of, points, record, train
from stepscope._options import resolve_options
from stepscope.hf import StepscopeCallback

PLUGIN = """
    import json, pathlib, time
    from stepscope.trackers import RefusedError, Tracker

    class Probe(Tracker):
        def __init__(self, source, out, api=None, api_key=None, queues=False):
            super().__init__(source)
            self.out, self.queues = pathlib.Path(out), queues

        def send(self, rows):
            if (self.out / "refuse").exists():
                raise RefusedError("no entry")
            while (self.out / "hang").exists():
                time.sleep(0.05)
            if (self.out / "down").exists():
                (self.out / "failed").touch()
                raise ConnectionError("http://me:s3cr3t-value@host is down")
            with (self.out / "rows").open("a") as file:
                for row in rows:
                    print(json.dumps({"step": row.step, "metrics": row.metrics}), file=file)

        def finish(self, summary):
            print("as clients do", flush=True)
            while (self.out / "hang_at_end").exists():
                time.sleep(0.05)
            (self.out / "status").write_text(summary["status"])
"""


class Probe:
    def __init__(self, directory):
        self.out = directory
        self.spec = {"name": "probe", "out": str(directory)}

    def losses(self):
        path = self.out / "rows"
        lines = path.read_text().splitlines() if path.exists() else []
        return [step for step, _ in points(map(json.loads, lines), "loss")]


@pytest.fixture
def probe(tmp_path, monkeypatch):
    """A tracker from another package, which files in its directory make misbehave."""
    site = tmp_path / "site"
    (site / "probe-1.dist-info").mkdir(parents=True)
    (site / "probe-1.dist-info/METADATA").write_text("Name: probe\nVersion: 1\n")
    (site / "probe-1.dist-info/entry_points.txt").write_text(
        "[stepscope.trackers]\nprobe = probe_tracker:Probe\n"
    )
    (site / "probe_tracker.py").write_text(textwrap.dedent(PLUGIN))
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site))
    return Probe(site)


@pytest.mark.parametrize(
    "text", ["jsonl,stdout", "jsonl, stdout,jsonl", '["jsonl", {"name": "stdout"}]']
)
def test_the_variable_takes_names_or_json(text, monkeypatch):
    monkeypatch.setenv("STEPSCOPE_TRACKERS", text)
    assert resolve_options({}).trackers == ({"name": "jsonl"}, {"name": "stdout"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"trackers": ["wanb"]},
            "'wanb'.* wandb, mlflow, tensorboard, aim, trackio, jsonl, stdout",
        ),
        ({"trackers": 3}, "unknown tracker 3"),
        ({"trackers": [{"project": "p"}]}, "has no name"),
        ({"trackers": {"name": "wandb", "projekt": "p"}}, "no setting 'projekt'.*project"),
        ({"trackers": {"name": "wandb", "upload": "yes"}}, "give true or false"),
        ({"trackers": "[jsonl"}, "not valid JSON"),
        ({"log_strategy": "every"}, "main, node or all"),
    ],
)
def test_a_wrong_option_fails_at_set_up(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        stepscope.start(tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_a_missing_package_warns_and_the_rest_goes_on(tmp_path, monkeypatch, capfd):
    monkeypatch.setitem(sys.modules, "wandb", None)
    run = record(tmp_path, trackers=["wandb", "jsonl"])
    assert "[wandb] extra" in capfd.readouterr().err
    assert "[wandb] extra" in gaps_of(shown(run))["trackers.wandb"]
    assert len(points(lines_of(run), "loss")) == 3


def test_training_imports_no_tracker_code_unless_asked(tmp_path):
    source = """
        stepscope.start(sys.argv[1], quiet=True).close()
        print([name for name in sys.modules if "trackers" in name])
    """
    assert run_script(source, tmp_path).stdout == "[]\n"


def test_each_step_has_its_phases_and_rates(tmp_path, clock):
    with stepscope.start(tmp_path, trackers=["jsonl"], config={"lr": 1}, quiet=True) as run:
        for step in (1, 2):
            with run.step():
                with run.phase("forward"):
                    clock.sleep(0.25 * step)
                run.count_tokens(real=100, slots=128)
            clock.sleep(0.25)  # The tail, which is recorded later.
            with run.phase("checkpoint"):
                clock.sleep(5)
    lines = lines_of(run.directory)
    assert lines[0] == {"type": "config", "config": {"lr": 1}}
    assert points(lines, "stepscope/step_s") == [(1, 0.5), (2, 0.75)]
    assert points(lines, "stepscope/phase/forward_s") == [(1, 0.25), (2, 0.5)]
    assert points(lines, "stepscope/phase/checkpoint_s") == [(1, 5), (2, 5)]
    assert points(lines, "stepscope/tokens/slots") == [(1, 128), (2, 128)]
    assert points(lines, "stepscope/tokens/per_second") == [(1, 200), (2, 100 / 0.75)]
    assert points(lines, "stepscope/system/process_bytes")
    assert lines[-1] == {"type": "summary", "summary": shown(tmp_path)}


def test_a_trainer_sends_its_logs_and_its_memory(tmp_path):
    callback = StepscopeCallback(trackers=["jsonl"], quiet=True)
    trainer = tiny.trainer(tmp_path, [callback], max_steps=4)
    trainer.train()
    lines, summary = lines_of(callback.run.directory), shown(tmp_path)
    logged = [(log["step"], log["loss"]) for log in trainer.state.log_history if "loss" in log]
    assert points(lines, "loss") == logged
    peaks = dict(points(lines, "stepscope/memory/peak_bytes"))
    assert list(peaks) == [1, 2, 3, 4]
    assert max(peaks.values()) == summary["memory"]["peak_bytes"]
    parameters = {value for _, value in points(lines, "stepscope/memory/parameters_bytes")}
    assert parameters == {summary["memory"]["max_bytes"]["parameters"]}


def test_odd_values_and_sizes_arrive_and_secrets_do_not(tmp_path, capfd):
    run = sending.record_oversized(tmp_path, ["jsonl", "stdout", "tensorboard"])
    lines, output = lines_of(run), capfd.readouterr()
    assert [value for _, value in points(lines, "odd")] == [1, "NaN", "Infinity", "-Infinity", 2]
    assert points(lines, "m1499") == [(1, 1499)]
    assert lines[0]["config"]["hub"] == sending.SECRET_CONFIG["hub"] | {"hub_token": "[redacted]"}
    assert "step 4  odd=-inf\n" in output.out
    assert output.out.splitlines()[-1].startswith("finished {")
    assert not sending.holds_secret(tmp_path)
    assert sending.SECRET not in output.out + output.err


def test_redone_steps_are_kept(tmp_path):
    lines = lines_of(sending.die_and_resume(tmp_path, ["jsonl"]))
    for name in ("loss", "stepscope/step_s"):
        assert [step for step, _ in points(lines, name)] == sending.RESUMED_STEPS
    assert lines[-1]["summary"]["status"] == "finished"
    assert lines[-1]["summary"]["steps"]["redone"] == 20


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGKILL, "killed"), (signal.SIGTERM, "terminated")]
)
def test_the_sender_outlives_the_job_and_says_how_it_ended(number, status, tmp_path, probe):
    sending.kill(sending.start_training(tmp_path / "runs", 50, [probe.spec]), number)
    path = probe.out / "status"
    assert eventually(lambda: path.exists() and path.read_text()) == status
    assert probe.losses() == list(range(1, 51))


def test_an_exception_is_sent_as_failed(tmp_path):
    with pytest.raises(KeyError), stepscope.start(tmp_path, trackers="jsonl", quiet=True) as run:
        raise KeyError
    assert lines_of(run.directory)[-1]["summary"]["status"] == "failed"


def test_an_outage_loses_nothing_and_holds_no_other_tracker_up(tmp_path, probe, capfd):
    (probe.out / "down").touch()
    with stepscope.start(tmp_path / "runs", trackers=[probe.spec, "jsonl"], quiet=True) as run:
        train(run, 1, 500)
        eventually((probe.out / "failed").exists)
        eventually(lambda: list(run.directory.glob("*.jsonl")))
        eventually(lambda: len(points(lines_of(run.directory), "loss")) == 500)
        assert not probe.losses()
        (probe.out / "down").unlink()
    assert probe.losses() == list(range(1, 501))
    errors = capfd.readouterr().err
    assert errors.count("is down") == 1
    assert sending.SECRET not in errors


@pytest.mark.parametrize("fault", ["hang", "refuse"])
def test_a_job_exits_with_its_own_code_and_sync_sends_the_rest(fault, tmp_path, probe):
    (probe.out / fault).touch()
    source = f"""
        import sending
        trackers = [{probe.spec} | dict(api_key=sending.SECRET)]
        with stepscope.start(sys.argv[1], trackers=trackers, finish_timeout_s=1) as run:
            sending.train(run, 1, 5)
        sys.exit(7)
    """
    result = run_script(source, tmp_path / "runs")
    assert result.returncode == 7
    assert sending.SECRET not in result.stderr
    assert not sending.holds_secret(tmp_path / "runs")
    assert not probe.losses()
    (probe.out / fault).unlink()
    assert cli(*sending.printed_command(result.stderr)).returncode == 0
    assert probe.losses() == [1, 2, 3, 4, 5]
    assert (probe.out / "status").read_text() == "finished"


def test_a_url_with_a_password_must_be_given_again(tmp_path, probe):
    spec = probe.spec | {"api": f"http://me:{sending.SECRET}@host"}
    (probe.out / "refuse").touch()
    run = record(tmp_path / "runs", trackers=spec)
    (probe.out / "refuse").unlink()
    assert not sending.holds_secret(run)
    assert "without its credentials" in cli("sync", run, "--to", "probe").stderr
    assert cli("sync", run, "--to", json.dumps(spec)).returncode == 0
    assert probe.losses() == [1, 2, 3]


def test_what_a_tracker_only_queued_is_sent_again(tmp_path, probe):
    (probe.out / "hang_at_end").touch()
    spec = probe.spec | {"queues": True}
    with stepscope.start(tmp_path / "runs", trackers=spec, finish_timeout_s=0.2) as run:
        train(run, 1, 2)
        eventually(lambda: probe.losses() == [1, 2])
    (probe.out / "hang_at_end").unlink()
    for _ in range(2):
        assert cli("sync", run.directory, "--to", "probe").returncode == 0
        assert probe.losses() == [1, 2, 1, 2]


def test_sync_sends_a_live_then_killed_run_once(tmp_path):
    process = sending.start_training(tmp_path, 30)
    run = stepscope.load(tmp_path).directory
    try:
        eventually(lambda: "rows; the run is still" in cli("sync", run, "--to", "jsonl").stderr)
        assert all(line["type"] != "summary" for line in lines_of(run))
    finally:
        sending.kill(process)
    assert cli("sync", tmp_path, "--to", "jsonl").returncode == 0
    lines = lines_of(run)
    assert [step for step, _ in points(lines, "loss")] == list(range(1, 31))
    assert lines[-1]["summary"]["status"] == "killed"
    assert "no new rows" in cli("sync", tmp_path, "--to", "jsonl").stderr
    assert lines_of(run) == lines


def test_sync_follows_to_the_end_and_keeps_a_second_sender_out(tmp_path):
    with stepscope.start(tmp_path, quiet=True) as run:
        follower = subprocess.Popen([PROGRAM, "sync", tmp_path, "--to", "jsonl", "--follow"])
        eventually(lambda: list(run.directory.glob("*.jsonl")))
        second = cli("sync", tmp_path, "--to", "jsonl")
        train(run, 1, 3)
    assert follower.wait(120) == 0
    assert second.returncode == 1
    assert "another process" in second.stderr
    assert len(points(lines_of(run.directory), "loss")) == 3


def test_bytes_past_the_cursor_are_written_over(tmp_path):
    run = record(tmp_path, trackers=["jsonl"])
    with (run / f"{run.name}.jsonl").open("a") as file:
        file.write('{"type": "torn')
    with stepscope.start(tmp_path, trackers=["jsonl"], resume_from_step=3, quiet=True) as resumed:
        train(resumed, 4, 4)
    assert [step for step, _ in points(lines_of(run), "loss")] == [1, 2, 3, 4]


def test_each_destination_has_its_own_cursor(tmp_path):
    run = record(tmp_path / "runs", trackers={"name": "jsonl", "dir": tmp_path / "a"})
    assert "no new rows" in cli("sync", run, "--to", "jsonl").stderr
    cli("sync", run, "--to", json.dumps({"name": "jsonl", "dir": "b"}), cwd=tmp_path)
    first, second = (tmp_path / name / f"{run.name}.jsonl" for name in "ab")
    assert first.read_text() == second.read_text()


def test_sync_draws_a_bar_on_a_terminal(tmp_path):
    record(tmp_path, steps=500)
    ours, theirs = pty.openpty()
    subprocess.run([PROGRAM, "sync", tmp_path, "--to", "jsonl"], stderr=theirs, check=True)
    assert b"jsonl [" + b"#" * 30 + b"] 100%" in os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize(
    "words", [["--to", "nope"], ["--to", "jsonl,stdout"], [], ["--to", "jsonl", "--rank", "1"]]
)
def test_sync_refuses_bad_usage_in_one_line(words, tmp_path):
    result = cli("sync", record(tmp_path), *words)
    assert result.returncode == 2
    assert len(result.stderr.splitlines()) == 1


@pytest.mark.parametrize(
    ("strategy", "senders"), [(None, [0]), ("node", [0, 2]), ("all", [0, 1, 2, 3])]
)
def test_log_strategy_picks_the_senders(strategy, senders, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    for rank in range(4):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("LOCAL_RANK", str(rank % 2))
        run = record(tmp_path, trackers="jsonl", log_strategy=strategy, resume_from_step=0)
    suffixes = [f"-rank{rank}" if rank else "" for rank in senders]
    assert {path.stem for path in run.glob("*.jsonl")} == {run.name + end for end in suffixes}
    assert all(len(points(lines_of(run, suffix), "loss")) == 3 for suffix in suffixes)
    assert len(shown(run)["ranks"]) == 4


def test_only_rank_0_summarises_the_other_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank in (2, 1, 0):
        monkeypatch.setenv("RANK", str(rank))
        run = record(tmp_path, steps=3, resume_from_step=0)
    summaries = []
    for rank, suffix in enumerate(["", "-rank1", "-rank2"]):
        assert cli("sync", run, "--to", "jsonl", "--rank", rank).returncode == 0
        summaries.append(lines_of(run, suffix)[-1]["summary"])
    assert [[item["rank"] for item in s["ranks"]] for s in summaries] == [[0, 1, 2], [1], [2]]
    assert [s["tokens"]["real"] for s in summaries] == [90, 30, 30]
    assert {s["status"] for s in summaries} == {"finished"}
    assert "one rank's summary" in gaps_of(summaries[1])["ranks"]


def test_stepscope_run_sends_what_trains_and_leaves_nothing_of_what_does_not(tmp_path):
    source = """
        import torch
        def build():
            model = torch.nn.Linear(2, 2)
            return model, torch.optim.SGD(model.parameters(), lr=0.1)
        untrained = build()
        untrained[0](torch.ones(2))
        with stepscope.start(sys.argv[1]) as run:
            model, optimizer = build()
            run.watch(model, optimizer)
            model(torch.ones(2)).sum().backward()
            optimizer.step()
    """
    command = script_command(source, tmp_path)
    result = cli("run", "-o", tmp_path, "--tracker", "jsonl", "--tracker", "stdout", "--", *command)
    assert result.returncode == 0, result.stderr
    (run,) = tmp_path.iterdir()
    assert [step for step, _ in points(lines_of(run), "stepscope/step_s")] == [1]
    assert result.stdout.count("finished {") == 1
