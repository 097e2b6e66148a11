"""One run across nodes, launchers and restarts."""

import os
import shutil
import socket
import subprocess
import sys
import textwrap

import pytest

import stepscope
from programs import cli, gaps_of, shown, strict_json, torchrun

TRAIN = """
    import os, sys, time, torch, torch.distributed as dist, stepscope

    def train(run, steps=3):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(10, 4))
        optimizer = torch.optim.SGD(model.parameters())
        run.watch(model, optimizer)
        for _ in range(steps):
            model(torch.ones(1, 10 * (1 + dist.get_rank())).long()).sum().backward()
            optimizer.step()
            run.log({"rank": dist.get_rank()})
"""


def script(directory, source):
    path = directory / "train.py"
    path.write_text(textwrap.dedent(TRAIN) + textwrap.dedent(source))
    return path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(processes):
    assert [process.wait(timeout=300) for process in processes] == [0] * len(processes)


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    """Two agents with a disk each. The second run is a resume in which one node is new."""
    root = tmp_path_factory.mktemp("nodes")
    source = """
        with stepscope.start(sys.argv[1], quiet=True) as run:
            dist.init_process_group("gloo")
            train(run)
        if dist.get_rank() == 1:
            time.sleep(0.5)  # The node that knows nothing asks first.
        with stepscope.start(sys.argv[2], resume_from_step=3, quiet=True) as run:
            train(run, steps=2)
        dist.destroy_process_group()
    """
    agent = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    agent += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    train = script(root, source)
    wait_for(
        [
            subprocess.Popen([*agent, f"--node-rank={node}", train, *disks], cwd=root)
            for node, disks in enumerate([("disks/a", "disks/c"), ("disks/b", "disks/b")])
        ]
    )
    return root / "disks"


def test_nodes_with_disks_of_their_own_make_one_run(nodes):
    result = cli("show", nodes / "a", nodes / "b", nodes / "c", "--json")
    summary = strict_json(result.stdout)
    assert [(a["first_step"], a["last_step"]) for a in summary["attempts"]] == [(1, 3), (4, 5)]
    assert [rank["tokens"]["real"] for rank in summary["ranks"]] == [50, 100]
    assert summary["missing_ranks"] == []
    assert shown(nodes) == summary
    assert stepscope.load(nodes / "c", nodes / "b", nodes / "a").summary() == summary
    assert list(stepscope.load(nodes).series("rank", rank=1)[1]) == [1] * 5


@pytest.mark.parametrize("to", ["csv", "jsonl", "timing", "perfetto", "prometheus"])
def test_every_export_takes_all_nodes(nodes, to):
    together = cli("export", nodes / "a", nodes / "b", nodes / "c", "--to", to)
    assert together.returncode == 0, together.stderr
    assert together.stdout == cli("export", nodes, "--to", to).stdout
    assert len(together.stdout) > len(cli("export", nodes / "c", "--to", to).stdout)


def test_the_other_commands_take_all_nodes(nodes, tmp_path):
    disks = [nodes / name for name in "abc"]
    assert "missing" not in cli("top", *disks).stdout
    assert cli("report", *disks, "-o", tmp_path / "page.html").returncode == 0
    assert "missing" not in (tmp_path / "page.html").read_text()
    assert cli("compare", nodes, nodes, "--max-memory-growth", "0%").returncode == 0


def test_a_rank_whose_directory_is_not_given_is_missing(nodes):
    summary = shown(nodes / "b")
    assert (summary["missing_ranks"], summary["tokens"]["real"]) == ([0], 100)
    assert "1 of 2 ranks" in gaps_of(summary)["ranks"]
    assert "rank 0 is missing" in cli("show", nodes / "b").stdout
    assert "rank 0 is missing" in cli("top", nodes / "b").stdout
    assert "rank 0 is missing" in stepscope.load(nodes / "b")._repr_html_()


def test_copies_may_be_renamed_or_overlap_but_not_be_of_another_run(nodes, tmp_path):
    for name in "abc":
        shutil.copytree(stepscope.load(nodes / name).directory, tmp_path / f"node {name}")
    assert stepscope.load(tmp_path, nodes / "b").summary() == shown(nodes)
    stepscope.start(tmp_path / "other", quiet=True).close()
    refused = cli("show", nodes / "a", tmp_path / "other")
    assert refused.returncode == 2
    assert "holds no part of run" in refused.stderr


def test_under_srun_ranks_that_start_before_the_process_group_meet_after_it(tmp_path):
    source = """
        with stepscope.start("out", quiet=True) as run:
            rank = int(os.environ["SLURM_PROCID"])
            dist.init_process_group("gloo", "file://" + sys.argv[1], rank=rank, world_size=2)
            train(run)
        assert stepscope.load(run.directory).summary()["world_size"] == 2
        dist.destroy_process_group()
    """
    command = [sys.executable, script(tmp_path, source), tmp_path / "store"]
    tasks = ({"SLURM_PROCID": str(task), "SLURM_STEP_NUM_TASKS": "2"} for task in range(2))
    wait_for([subprocess.Popen(command, cwd=tmp_path, env=os.environ | task) for task in tasks])
    summary = shown(tmp_path / "out")
    assert [rank["tokens"]["real"] for rank in summary["ranks"]] == [30, 60]
    assert (summary["status"], summary["run_id"]) == (
        "finished",
        stepscope.load(tmp_path / "out").directory.name,
    )


def test_ranks_with_no_launcher_take_their_place_from_the_process_group(tmp_path):
    source = """
        def work(rank):
            dist.init_process_group("gloo", "file://" + sys.argv[1], rank=rank, world_size=2)
            if rank == 0:
                stepscope.start("only rank 0", quiet=True).close()
            with stepscope.start("out", quiet=True) as run:
                train(run)
            dist.destroy_process_group()

        import torch._dynamo
        torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
    """
    command = [sys.executable, script(tmp_path, source), tmp_path / "store"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=300)
    assert [rank["tokens"]["real"] for rank in shown(tmp_path / "out")["ranks"]] == [30, 60]


def test_a_rank_is_killed_and_restarted_by_the_elastic_agent(tmp_path):
    source = """
        restarts, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
        if restarts == 0 and rank == 1:  # It dies before it has recorded anything.
            while not os.path.exists("started"):
                time.sleep(0.01)
            os._exit(1)
        with stepscope.start("out", quiet=True) as run:
            open("started", "w").close()
            store = f"file://{os.getcwd()}/store{restarts}"
            dist.init_process_group("gloo", store, rank=rank, world_size=2)
            train(run)
            if restarts == 1 and rank == 1:
                os.kill(os.getpid(), 9)
            dist.barrier()
        dist.destroy_process_group()
    """
    command = [*torchrun(2), "--max-restarts=2", script(tmp_path, source)]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=300, capture_output=True)
    summary = shown(tmp_path / "out")
    first, second, third = summary["attempts"]
    assert (first["last_step"], second["ended_in"]["rank"]) == (None, 1)
    assert (third["status"], third["tokens"]["real"]) == ("finished", 90)
    assert (summary["steps"]["count"], summary["steps"]["redone"]) == (6, 3)
    assert len(list((tmp_path / "out").iterdir())) == 1
