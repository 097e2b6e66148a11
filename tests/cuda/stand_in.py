"""The real CUDA build of torch, with its own allocator and events, on a stand-in for the GPU.

The first use installs that build, which takes about 5 GB, into build/cuda-torch. As a program, this
runs a script there, with kernels that take no time: python tests/cuda/stand_in.py SCRIPT [ARG...]
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

TORCH = "torch==2.14.1"
HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]


def install_torch():
    target = ROOT / "build" / "cuda-torch"
    if not (target / f"{TORCH.replace('==', '-')}.dist-info").exists():
        install = ["pip", "install", "--quiet", "--upgrade", "--no-compile", "--target", target]
        subprocess.run([sys.executable, "-m", *install, TORCH], check=True)
    return target


def build(directory, kernel_ms=1):
    """Returns the environment of a process that runs on it."""
    cuda_torch, driver = install_torch(), directory / "libcuda.so.1"
    roots = (cuda_torch, Path(sysconfig.get_path("purelib")))
    includes = [f"-I{root}/nvidia/cu13/include" for root in roots]
    runtime = ["cc", *includes, f"-DKERNEL_MS={kernel_ms}", HERE / "runtime.c"]
    nvml = ["c++", "-std=c++20", ROOT / "tests" / "cpp" / "fakes" / "nvml.cpp"]
    for command, library in ((runtime, driver), (nvml, directory / "libnvidia-ml.so.1")):
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library]
        subprocess.run([*command, *flags], check=True)
    return os.environ | {
        "PYTHONPATH": f"{cuda_torch}:{ROOT / 'tests' / 'gpu'}",
        "LD_PRELOAD": str(driver),
        "LD_LIBRARY_PATH": str(directory),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        environment = build(Path(folder), kernel_ms=0)
        sys.exit(subprocess.call([sys.executable, *sys.argv[1:]], env=environment))
