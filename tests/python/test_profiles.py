"""Profiles that a run takes itself, on the CPU."""

import time

import pytest
import torch

import stepscope
from programs import cli, gaps_of, start_script, strict_json


class Job:
    def __init__(self):
        torch.manual_seed(0)
        layers = (torch.nn.Linear(256, 256, bias=False) for _ in range(3))
        self.network = torch.nn.Sequential(*layers)
        self.optimizer = torch.optim.AdamW(self.network.parameters())

    def step(self):
        self.network(torch.ones(512, 256)).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def summary(self, directory, train=None, **options):
        with stepscope.start(directory, quiet=True, **options) as run:
            run.watch(self.network, self.optimizer)
            for _ in range(12):
                (train or self.step)()
        return stepscope.load(directory).summary()


def test_a_profiled_step_has_its_operators_and_is_not_steady(tmp_path):
    plain, job = Job(), Job()
    steady = plain.summary(tmp_path / "plain")["steady"]["steps"]
    summary = job.summary(tmp_path / "profiled", profile_step="7, 8")
    assert [profile["step"] for profile in summary["profiles"]] == [7, 8]
    assert summary["steady"]["steps"] == steady - 2
    assert summary["findings"] == []
    profile = summary["profiles"][0]
    # Three in forward, three for the weights' gradients and two for the inputs'.
    assert {use["name"]: use["calls"] for use in profile["top"]}["aten::mm"] == 8
    assert sum(profile["by_class_s"].values()) == pytest.approx(profile["busy_s"], rel=0.001)
    assert profile["by_class_s"]["matmul"] > 0
    assert profile["by_class_s"]["optimizer"] > 0
    assert all(map(torch.equal, plain.network.parameters(), job.network.parameters()))
    assert not torch.autograd._profiler_enabled()


def test_a_users_trace_gives_torchs_own_figures(tmp_path):
    job = Job()
    job.summary(tmp_path)
    with torch.profiler.profile() as theirs:
        job.step()
    theirs.export_chrome_trace(str(tmp_path / "trace.json"))
    result = cli("show", tmp_path, "--trace", tmp_path / "trace.json", "--json")
    [profile] = strict_json(result.stdout)["profiles"]
    expected = {use.key: use for use in theirs.key_averages()}["aten::mm"]
    ours = {use["name"]: use for use in profile["top"]}["aten::mm"]
    assert ours["calls"] == expected.count
    assert ours["seconds"] == pytest.approx(expected.self_cpu_time_total / 1e6, rel=0.01)


@pytest.mark.parametrize("profile_step", [2, 3, 4])
def test_a_users_scheduled_profiler_wins(tmp_path, profile_step):
    job, calls = Job(), []
    with torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=2, warmup=1, active=1, repeat=1),
        on_trace_ready=lambda done: calls.extend(e for e in done.events() if e.name == "aten::mm"),
    ) as theirs:
        summary = job.summary(
            tmp_path, lambda: (job.step(), theirs.step()), profile_step=profile_step
        )
    assert len(calls) == 8
    assert len(summary["profiles"]) == (profile_step == 2)
    assert ("profiles" in gaps_of(summary)) == (profile_step != 2)


def test_ours_yields_to_a_profiler_that_starts_inside_the_step(tmp_path):
    job, seen = Job(), []

    def look(*_):
        with torch.profiler.profile() as theirs:
            torch.ones(3).cumsum(0)
        seen.append("aten::cumsum" in {event.name for event in theirs.events()})

    job.network[1].register_forward_hook(look)
    summary = job.summary(tmp_path, profile_step=3)
    assert seen == [True] * 12
    assert summary["profiles"] == []
    assert "step 3 was not profiled: another profiler" in gaps_of(summary)["profiles"]


def test_a_failure_in_a_profiled_step_leaves_no_profiler_on(tmp_path):
    job = Job()
    before = dict(vars(torch.autograd.profiler.profile))
    job.network[1].register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        job.summary(tmp_path, profile_step=1)
    assert not torch.autograd._profiler_enabled()
    assert vars(torch.autograd.profiler.profile) == before


def test_a_live_job_is_profiled_on_request(tmp_path):
    source = """
        from test_profiles import Job
        job = Job()
        with stepscope.start(sys.argv[1], quiet=True) as run:
            run.watch(job.network, job.optimizer)
            job.step()
            print(flush=True)
            while not os.path.exists(sys.argv[2]):
                job.step()
        """
    with start_script(source, tmp_path / "runs", tmp_path / "stop") as process:
        try:
            time.sleep(0.2)
            asked = cli("profile", tmp_path / "runs", "--steps", " 2")
        finally:
            (tmp_path / "stop").touch()
    assert (process.returncode, asked.returncode) == (0, 0), asked.stderr
    assert "aten::mm" in asked.stdout
    assert len(stepscope.load(tmp_path / "runs").summary()["profiles"]) == 2
    assert "is not live" in cli("profile", tmp_path / "runs").stderr
    assert "from 1 to 10" in cli("profile", tmp_path / "runs", "--steps", "0").stderr
