"""The Perfetto and Prometheus exports. tests/trackers has TensorBoard's reader and promtool."""

import itertools
import subprocess

import pytest

import sending
import stepscope
import tiny
from programs import PROGRAM, cli, strict_json
from sending import eventually, record, train


def trace_of(directory):
    path = directory / "trace.json"
    result = cli("export", directory, "--to", "perfetto", "-o", path)
    assert result.returncode == 0, result.stderr
    events = strict_json(path.read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    for a, b in itertools.combinations(slices, 2):
        if a["tid"] == b["tid"]:
            a, b = sorted([a, b], key=lambda event: (event["ts"], -event["dur"]))
            a_end = a["ts"] + a["dur"]
            assert b["ts"] >= a_end or b["ts"] + b["dur"] <= a_end, (a, b)
    return events


def test_perfetto_has_steps_and_the_phases_of_scanned_ones(tmp_path, clock):
    with stepscope.start(tmp_path, scan_step=2, quiet=True) as run:
        for _ in range(3):
            with run.step():
                for phase, seconds in (("forward", 1), ("backward", 2)):
                    with run.phase(phase):
                        clock.sleep(seconds)
        with run.phase('save "it"'):
            clock.sleep(5)
    slices = [(e["name"], e["ts"] / 1e6, e["dur"] / 1e6) for e in trace_of(tmp_path) if "dur" in e]
    assert slices == [
        ("step 1", 0, 3),
        ("step 2", 3, 3),
        ("forward", 3, 1),
        ("backward", 4, 2),
        ("step 3", 6, 3),
        ('save "it"', 9, 5),
    ]


def test_perfetto_has_a_process_and_memory_for_each_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        network = tiny.model()
        optimizer = tiny.torch.optim.SGD(network.parameters(), lr=0.1)
        with stepscope.start(tmp_path, resume_from_step=0, quiet=True) as run:
            run.watch(network, optimizer)
            for _ in range(6):
                tiny.train_step(network, optimizer, tiny.batch())
    events = trace_of(tmp_path)
    processes = {e["args"]["name"][:6]: e["pid"] for e in events if e["name"] == "process_name"}
    for rank in stepscope.load(tmp_path).summary()["ranks"]:
        own = [event for event in events if event["pid"] == processes[f"rank {rank['rank']}"]]
        peaks = [sum(event["args"].values()) for event in own if event["name"] == "peak bytes"]
        assert (len(peaks), max(peaks)) == (6, rank["memory"]["peak_bytes"])
        assert {"step 6", "forward", "backward", "optimizer"} <= {event["name"] for event in own}


def test_perfetto_shows_both_attempts_of_a_resumed_run(tmp_path):
    sending.die_and_resume(tmp_path, [])
    steps = [event for event in trace_of(tmp_path) if event.get("cat") == "step"]
    assert [event["args"]["step"] for event in steps] == sending.RESUMED_STEPS
    assert [event["ts"] for event in steps] == sorted(event["ts"] for event in steps)


def samples_in(path, run):
    lines = path.read_text().replace(f'run_id="{run.name}"', "").splitlines()
    return dict(line.rsplit(" ", 1) for line in lines if not line.startswith("#"))


def test_prometheus_has_the_summary_and_the_latest_values(tmp_path):
    run, path = record(tmp_path), tmp_path / "run.prom"
    assert cli("export", run, "--to", "prometheus", "-o", path).returncode == 0
    samples = samples_in(path, run)
    assert samples['stepscope_status{,status="finished"}'] == "1"
    assert samples["stepscope_steps_total{}"] == "3"
    assert samples['stepscope_tokens_total{,rank="0",kind="real"}'] == "30"
    assert samples['stepscope_latest_value{,name="loss"}'] == "3"
    assert not any("supervised" in name or "peak_memory" in name for name in samples)


def test_prometheus_follows_by_replacing_the_file(tmp_path):
    path = tmp_path / "collector/run.prom"
    path.parent.mkdir()
    with stepscope.start(tmp_path / "runs", quiet=True) as run:
        words = ["export", run.directory, "--to", "prometheus", "--follow", "-o", path]
        follower = subprocess.Popen([PROGRAM, *words])
        eventually(path.exists)
        (tmp_path / "early.prom").hardlink_to(path)
        train(run, 1, 2)
    assert follower.wait(120) == 0
    early, late = (samples_in(file, run.directory) for file in (tmp_path / "early.prom", path))
    assert early['stepscope_status{,status="running"}'] == "1"
    assert late['stepscope_status{,status="finished"}'] == "1"
    assert late['stepscope_latest_value{,name="loss"}'] == "2"
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("to", ["tensorboard", "perfetto", "prometheus"])
def test_an_output_that_cannot_be_written_is_one_line(to, tmp_path):
    (tmp_path / "file").touch()
    result = cli("export", record(tmp_path), "--to", to, "-o", tmp_path / "file/inside")
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)
