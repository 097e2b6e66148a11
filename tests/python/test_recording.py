"""Where a run is recorded, as what job, and with what ending."""

import os
import shutil
import signal
import time

import pytest

import stepscope
import tiny
from programs import run_script, shown
from stepscope.hf import StepscopeCallback, _compat


@pytest.mark.parametrize("url", ["s3://bucket/run", "GS://bucket/run", "hdfs:/runs"])
def test_a_url_is_refused(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="record into a local directory, and copy"):
        stepscope.start(url)
    assert not list(tmp_path.iterdir())


def test_a_fault_is_told_after_a_gap_of_the_same_name(tmp_path, capfd):
    with stepscope.start(tmp_path, quiet=True) as run:
        run.recorder.gap("flops", "it is compiled")
        run.recorder.fault("flops", "it broke")
    assert capfd.readouterr().err.count("it broke") == 1
    reasons = [gap["why"] for gap in shown(tmp_path)["gaps"] if gap["what"] == "flops"]
    assert reasons == ["it is compiled", "it broke"]


def test_a_resume_joins_the_original_and_not_a_copy(tmp_path):
    with stepscope.start(tmp_path) as run, run.step():
        pass
    for name in ("backup", f"{run.directory.name}.bak", "0"):
        shutil.copytree(run.directory, tmp_path / name)
    with stepscope.start(tmp_path, resume_from_step=1) as resumed:
        assert resumed.directory == run.directory


def test_a_later_attempt_folds_a_dead_ring_into_its_log(tmp_path):
    for attempt in range(5):
        killed = run_script(
            """
            run = stepscope.start(sys.argv[1], resume_from_step=int(sys.argv[2]))
            with run.step():
                run.count_tokens(real=7)
            with run.step(), run.phase("backward"):
                run.log({"loss": 1.0})
                os.kill(os.getpid(), 9)
            """,
            tmp_path,
            attempt,
        )
        assert killed.returncode == -signal.SIGKILL
    before = shown(tmp_path)["attempts"]
    stepscope.start(tmp_path, resume_from_step=5).close()
    assert not list(tmp_path.glob("*/*.ring"))
    after = shown(tmp_path)
    assert after["attempts"][:5] == before
    assert [attempt["ended_in"]["phase"] for attempt in before] == ["backward"] * 5
    assert list(stepscope.load(tmp_path).series("loss")[0]) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("marks_steps", [False, True])
@pytest.mark.parametrize("task", [0, 2])
def test_a_task_of_srun_with_no_process_group_is_a_job_of_one(
    tmp_path, monkeypatch, task, marks_steps
):
    monkeypatch.setenv("SLURM_PROCID", str(task))
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    network = tiny.model()
    optimizer = tiny.torch.optim.SGD(network.parameters())
    tracker = {"name": "jsonl", "dir": str(tmp_path / "sent")}
    with stepscope.start(tmp_path / "runs", trackers=[tracker]) as run:
        run.watch(network, optimizer)
        for _ in range(3):
            with run.step() if marks_steps else open(os.devnull):
                run.log({"loss": tiny.train_step(network, optimizer, tiny.batch())})
    summary = shown(tmp_path / "runs")
    assert (summary["world_size"], [rank["rank"] for rank in summary["ranks"]]) == (1, [0])
    assert (summary["status"], summary["tokens"]["real"]) == ("finished", 3 * 4 * 32)
    *rows, _summary = next(tmp_path.glob("sent/**/*.jsonl")).read_text().splitlines()
    assert sum('"loss"' in row for row in rows) == 3


def test_a_checkpoint_at_sigterm_ends_the_run_as_terminated(tmp_path):
    class Preempting(tiny.transformers.TrainerCallback):
        def on_optimizer_step(self, args, state, control, **_):
            if state.global_step == 3:
                saver = _compat.checkpointer_at_sigterm(trainer)
                saver.kill_wait = 0
                signal.raise_signal(signal.SIGTERM)
                while not saver.is_checkpoint_requested:
                    time.sleep(0.01)

    callbacks = [StepscopeCallback(), Preempting()]
    trainer = tiny.trainer(tmp_path, callbacks, enable_jit_checkpoint=True, max_steps=1000)
    trainer.train()
    summary = shown(tmp_path)
    assert (summary["status"], summary["steps"]["count"]) == ("terminated", 4)
    saved = [made["path"] for made in summary["artifacts"] if made["kind"] == "checkpoint"]
    assert saved == [str(tmp_path / "checkpoint-4")]


class Homemade:
    """A framework that stepscope has never heard of."""

    def fit(self, callback, model, optimizer, directory):
        callback.on_begin(self, directory, model, optimizer)
        for step in (11, 12, 13):
            callback.begin_step()
            tiny.train_step(model, optimizer, tiny.batch())
            tiny.train_step(model, optimizer, tiny.batch())
            callback.end_step(step)
        callback.end_run()


def test_an_adapter_for_another_framework(tmp_path):
    class Callback(stepscope.Adapter):
        framework = "pytest"

        def on_begin(self, trainer, directory, model, optimizer):
            run = self.start_run(trainer, directory, config={"rate": 2}, resume_from_step=10)
            run.watch(model, optimizer)

    network = tiny.model()
    optimizer = tiny.torch.optim.SGD(network.parameters())
    Homemade().fit(Callback(config={"seed": 1}), network, optimizer, tmp_path)
    summary = shown(tmp_path)
    assert (summary["steps"]["count"], summary["samples"]["count"]) == (3, 24)
    assert summary["config"] == {"rate": 2, "seed": 1}
    assert summary["framework"] == {
        "name": "pytest",
        "trainer_class": "test_recording.Homemade",
        "version": pytest.__version__,
    }


def test_a_scripts_trainer_is_recorded_as_the_librarys(tmp_path):
    class Mine(tiny.transformers.Trainer):
        pass

    tiny.trainer(tmp_path, [StepscopeCallback()], kind=Mine, max_steps=1).train()
    assert shown(tmp_path)["framework"] == {
        "name": "transformers",
        "trainer_class": "transformers.trainer.Trainer",
        "version": tiny.transformers.__version__,
    }


def test_a_phase_of_ones_own_may_lie_inside_the_step(tmp_path, clock):
    with stepscope.start(tmp_path) as run:
        for _ in range(3):
            with run.step():
                with run.phase("rollout", in_step=True):
                    clock.sleep(2)
                with run.phase("forward"):
                    clock.sleep(1)
            with run.phase("upload"):
                clock.sleep(4)
    summary = shown(tmp_path)
    phases = {name: seconds for name, seconds in summary["time"]["phases_s"].items() if seconds}
    assert phases == {"rollout": 6, "forward": 3, "upload": 12}
    assert summary["steps"]["median_s"] == 3
