"""Waits, profiles, modules and NCCL on a real device."""

import inspect
import os
import subprocess
import time

import pytest
import torch
from gpu_job import Job

from programs import script_command, shown

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no CUDA device")


def findings(summary):
    return {finding["kind"]: finding for finding in summary["findings"]}


def for_seconds(job, seconds=5):
    def train(run):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            job.train(run, 1)

    return train


def test_tiny_kernels_are_host_bound(tmp_path):
    job = Job(width=64, depth=60, rows=1, length=16)
    summary = job.summary(tmp_path, for_seconds(job))
    assert summary["steady"]["device_busy"] < 0.5
    assert summary["device_waits"]["per_step"] == 0
    assert set(findings(summary)) == {"host_bound"}


def test_waits_are_counted_and_their_line_is_named(tmp_path):
    job, lines = Job(width=1024, depth=40, rows=2, length=512), set()

    def check(module, inputs, output):
        lines.add((bool(output.isnan().any()), inspect.currentframe().f_lineno))

    for layer in job.network.layers:
        layer.register_forward_hook(check)
    summary = job.summary(tmp_path, for_seconds(job))
    [(_, line)] = lines
    assert summary["device_waits"]["per_step"] == 40
    site = {"file": __file__, "line": line, "function": "check", "waits": 40}
    assert summary["device_waits"]["site"] == site
    assert f"{__file__}:{line}" in findings(summary)["sync_heavy"]["message"]


def test_a_profile_has_torchs_kernels_and_weights_have_modules(tmp_path):
    job = Job(width=4096, depth=8, rows=8, length=512)
    summary = job.summary(tmp_path, lambda run: job.train(run, 16), profile_step=9)
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as theirs:
        job.step()
    kernels = [e for e in theirs.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    kernels = [kernel for kernel in kernels if not kernel.is_user_annotation]
    [profile] = summary["profiles"]
    assert (profile["step"], profile["of"]) == (9, "kernels")
    assert profile["launches"] == pytest.approx(len(kernels), abs=8)  # Counting tokens takes a few.
    assert profile["busy_s"] == pytest.approx(sum(k.device_time for k in kernels) / 1e6, rel=0.05)
    assert profile["by_class_s"]["matmul"] > 0.8 * profile["busy_s"]
    assert "slow_precision" in findings(summary)
    held = {use["module"]: use["at_peak_bytes"] for use in summary["scans"][0]["modules"]}
    assert held["layers.0"]["parameters"] == 4 * 4096**2
    assert held["layers.0"]["optimizer"] == 8 * 4096**2


RANK = """
    import torch, torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    from gpu_job import Job
    rank = int(os.environ["RANK"])
    dist.init_process_group("nccl", f"file://{sys.argv[1]}/store", rank=rank, world_size=2)
    job = Job(width=int(sys.argv[3]))
    if sys.argv[2] == "fsdp":
        for part in (*job.network.layers, job.network):
            fully_shard(part)
        job.optimizer = torch.optim.AdamW(job.network.parameters())
    else:
        job.network = torch.nn.parallel.DistributedDataParallel(job.network)
    if sys.argv[2] == "straggler" and rank == 1:
        job.network.module.register_forward_hook(lambda *_: time.sleep(0.1))
    job.summary(sys.argv[1] + "/runs", lambda run: job.train(run, 20))
    dist.destroy_process_group()
    """


def on_two_ranks(directory, kind, width):
    """Both use one card, and take each other for different hosts, which talk over loopback."""
    off = dict.fromkeys(("NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE", "NCCL_IB_DISABLE"), "1")
    paths = os.pathsep.join([os.path.dirname(__file__), os.environ.get("PYTHONPATH", "")])
    shared = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_RAS_ENABLE": "0", "PYTHONPATH": paths}
    shared |= {"WORLD_SIZE": "2", "LOCAL_RANK": "0", **off}
    ranks = [
        subprocess.Popen(
            script_command(RANK, directory, kind, width),
            env=os.environ | shared | {"RANK": rank, "NCCL_HOSTID": f"host-{rank}"},
        )
        for rank in "01"
    ]
    try:
        assert [rank.wait(90) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return shown(directory / "runs")


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_slow_network_is_communication_bound(tmp_path, kind):
    summary = on_two_ranks(tmp_path, kind, 2048)
    figures = summary["steady"]["figures"]
    assert 0.6 < figures["communication/exposed_s"] / figures["step_s"] <= 1.02
    assert "communication_bound" in findings(summary)


def test_a_slow_rank_is_a_straggler(tmp_path):
    assert findings(on_two_ranks(tmp_path, "straggler", 64))["straggler"]["rank"] == 1
