"""Runs tests on the CUDA build of torch, with the stand-in of stand_in.py for a GPU."""

import os
import platform
import subprocess
import sys

import pytest
import stand_in

from programs import ROOT, run_script

HERE = stand_in.HERE

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="tried on x86-64 only")


@pytest.fixture(scope="module")
def cuda_torch():
    return stand_in.install_torch()


@pytest.fixture(scope="module")
def on_stand_in(tmp_path_factory):
    preloaded = stand_in.build(tmp_path_factory.mktemp("stand-in"))

    def run_tests(*tests, **environment):
        command = [sys.executable, "-m", "pytest", "--quiet", "-p", "no:cacheprovider", *tests]
        result = subprocess.run(
            command, env=preloaded | environment, cwd=ROOT, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        assert "skipped" not in result.stdout

    return run_tests


def test_with_the_caching_allocator(on_stand_in):
    on_stand_in(f"{HERE}/on_stand_in.py::TestCaching", "tests/gpu/test_gpu.py::TestAnywhere")


def test_with_the_asynchronous_allocator(on_stand_in):
    on_stand_in(
        f"{HERE}/on_stand_in.py::TestAsynchronous",
        PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync",
    )


def test_training_on_the_cpu_leaves_cuda_alone(cuda_torch, tmp_path):
    source = """
        import torch
        network = torch.nn.Linear(1000, 1000, bias=False)
        optimizer = torch.optim.SGD(network.parameters())
        with stepscope.start(sys.argv[1]) as run:
            run.watch(network, optimizer)
            network(torch.ones(1000)).sum().backward()
            optimizer.step()
        memory = stepscope.load(sys.argv[1]).summary()["memory"]
        print(torch.version.cuda is not None, torch.cuda.is_initialized())
        print(memory["device"], memory["method"], memory["max_bytes"]["gradients"])
    """
    environment = {"PYTHONPATH": str(cuda_torch), "CUDA_VISIBLE_DEVICES": ""}
    result = run_script(source, tmp_path, env=os.environ | environment)
    assert result.stdout == "True False\ncpu allocator 4000000\n", result.stderr
