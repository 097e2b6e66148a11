"""The real CUDA build of torch, with its own allocator and events, on a stand-in for the GPU.

The first run installs that build, which takes about 5 GB, into build/cuda-torch.
"""

import os
import platform
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from fake_device import build_fake
from programs import ROOT, run_script

TORCH = "torch==2.14.1"
HERE = Path(__file__).parent

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="tried on x86-64 only")


@pytest.fixture(scope="module")
def cuda_torch():
    target = ROOT / "build" / "cuda-torch"
    if not (target / f"{TORCH.replace('==', '-')}.dist-info").exists():
        install = ["pip", "install", "--quiet", "--upgrade", "--no-compile", "--target", target]
        subprocess.run([sys.executable, "-m", *install, TORCH], check=True)
    return target


@pytest.fixture(scope="module")
def on_stand_in(cuda_torch, tmp_path_factory):
    directory = tmp_path_factory.mktemp("stand-in")
    build_fake(directory, "nvml.cpp", "libnvidia-ml.so.1")
    driver = directory / "libcuda.so.1"
    roots = (cuda_torch, Path(sysconfig.get_path("purelib")))
    includes = [f"-I{root}/nvidia/cu13/include" for root in roots]
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{driver.name}", "-o", driver]
    subprocess.run(["cc", *includes, *flags, HERE / "runtime.c"], check=True)

    def run_tests(*tests, **environment):
        environment |= {
            "PYTHONPATH": f"{cuda_torch}:{ROOT / 'tests' / 'gpu'}",
            "LD_PRELOAD": str(driver),
            "LD_LIBRARY_PATH": str(directory),
        }
        command = [sys.executable, "-m", "pytest", "--quiet", "-p", "no:cacheprovider", *tests]
        result = subprocess.run(
            command, env=os.environ | environment, cwd=ROOT, capture_output=True, text=True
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
