"""Installs stepscope as users do, outside the checkout, and uses it there."""

import json
import re
import subprocess
import sys
import sysconfig
import venv

import pytest

from programs import ROOT

RECORD = """
import sys, stepscope
with stepscope.start("runs") as run, run.step():
    run.count_tokens(real=7)
assert "torch" not in sys.modules
"""


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_pip_install(tmp_path, source):
    if source == "git":
        target = f"git+file://{ROOT}"
    else:
        # Without a flag, the wheel is built from the sdist.
        flags = ["--sdist"] if source == "sdist" else []
        run(sys.executable, "-m", "build", *flags, "--outdir", "dist", ROOT, cwd=tmp_path)
        (target,) = tmp_path.glob("dist/*.whl" if source == "wheel" else "dist/*.tar.gz")
    venv.create(tmp_path / "env", with_pip=True)
    programs = tmp_path / "env" / "bin"
    run(programs / "pip", "install", target, cwd=tmp_path)

    run(programs / "python", "-c", RECORD, cwd=tmp_path)
    shown = run(programs / "stepscope", "show", "runs", "--json", cwd=tmp_path)
    assert json.loads(shown)["tokens"]["real"] == 7
    demo = subprocess.run([programs / "stepscope", "demo"], capture_output=True, text=True)
    assert (demo.returncode, demo.stderr) == (
        2,
        "stepscope: torch is not installed; install stepscope with its [demo] extra\n",
    )


def test_the_cmake_package_needs_no_python(tmp_path):
    site = sysconfig.get_path("platlib")
    libraries = f"-DCMAKE_PREFIX_PATH={site}/cmeel.prefix;{site}/nlohmann_json"
    no_python = "-DCMAKE_DISABLE_FIND_PACKAGE_Python=ON"
    run("cmake", "-S", ROOT, "-B", "core", "-GNinja", libraries, no_python, cwd=tmp_path)
    run("cmake", "--build", "core", cwd=tmp_path)
    run("cmake", "--install", "core", "--prefix", tmp_path / "prefix", cwd=tmp_path)

    example = ROOT / "examples" / "cpp_trainer"
    run(
        "cmake", "-S", example, "-B", "user", f"-DCMAKE_PREFIX_PATH={tmp_path}/prefix", cwd=tmp_path
    )
    run("cmake", "--build", "user", cwd=tmp_path)
    assert "200 steps" in run("user/cpp_trainer", "runs", cwd=tmp_path)
    assert "200 steps" in run("prefix/bin/stepscope", "show", "runs", cwd=tmp_path)


def test_pip_builds_with_the_oldest_libraries_of_a_system(tmp_path):
    asked = (ROOT / "cmake" / "dependencies.cmake").read_text()
    oldest = re.findall(r"find_package\((fmt|nlohmann_json) ([\d.]+)", asked)
    assert len(oldest) == 2
    system = tmp_path / "system"
    create = ["micromamba", "create", "--yes", "--no-deps", "--channel", "conda-forge"]
    run(*create, "--prefix", system, *map("=".join, oldest), cwd=tmp_path)
    venv.create(tmp_path / "env", with_pip=True)
    programs = tmp_path / "env" / "bin"
    settings = [f"-Cbuild-dir={tmp_path}/build", "-Ccmake.build-type=None"]
    settings += [f"-Ccmake.define.{name}_ROOT={system}" for name, _ in oldest]
    run(programs / "pip", "install", ROOT, *settings, cwd=tmp_path)

    cache = (tmp_path / "build" / "CMakeCache.txt").read_text()
    assert all(f"{name}_DIR:PATH={system}" in cache for name, _ in oldest)
    run(programs / "python", "-c", RECORD, cwd=tmp_path)
    shown = run(programs / "stepscope", "show", "runs", "--json", cwd=tmp_path)
    assert json.loads(shown)["tokens"]["real"] == 7
