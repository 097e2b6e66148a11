"""Installs each wheel of `make wheel` outside the checkout, and runs the demo with no compiler."""

import json
import os
import re
import shutil
import subprocess

import pytest

from programs import ROOT

SUPPORTED = re.findall(r"Python :: (3\.\d+)", (ROOT / "pyproject.toml").read_text())


@pytest.mark.parametrize("version", SUPPORTED)
def test_the_wheel_installs_and_runs_the_demo(version, tmp_path):
    (wheel,) = ROOT.glob(f"dist/*-cp{version.replace('.', '')}-manylinux*.whl")
    python = subprocess.check_output(["scripts/get-python", version, "build/pythons"], cwd=ROOT)
    programs = tmp_path / "env" / "bin"
    subprocess.run([python.strip(), "-m", "venv", programs.parent], check=True)

    def run(*command):
        """Only the new environment's programs can be found."""
        environment = os.environ | {"PATH": str(programs), "HF_HUB_OFFLINE": "1"}
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    run("pip", "install", "--no-index", wheel)
    # uv links to its cache, so the environments share one copy of torch's CUDA libraries.
    install = [shutil.which("uv"), "pip", "install", "--quiet", "--only-binary=:all:"]
    run(*install, "--python", programs / "python", f"{wheel}[demo]")
    assert "The loss went from" in run("stepscope", "demo", "--steps", "12")
    summary = json.loads(run("stepscope", "show", "runs/demo", "--json"))
    assert (summary["status"], summary["steps"]["count"]) == ("finished", 12)
    assert summary["memory"]["method"] == "allocator"
    assert summary["tokens"]["real"] > 0
    shutil.rmtree(programs.parent)
