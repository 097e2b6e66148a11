"""The stepscope program, and what people get when they ask for something wrong."""

import importlib.metadata
import os
import pty
import subprocess

import pytest

import stepscope
import tiny
from programs import PROGRAM, ROOT, cli, run_script, shown
from stepscope.hf import StepscopeCallback


@pytest.fixture
def run_directory(tmp_path):
    directory = tmp_path / "mes essais 実験"
    with stepscope.start(directory) as run, run.step(), run.phase("\x1b[2Jwipe"):
        run.log({"loss": 1})
    return directory


def test_version_and_help():
    assert cli("--version").stdout == f"stepscope {importlib.metadata.version('stepscope')}\n"
    assert stepscope.__version__ == importlib.metadata.version("stepscope")
    listing = cli("--help").stdout.split("Commands:\n")[1].split("\n\n")[0]
    for command in (line.split()[0] for line in listing.splitlines()):
        result = cli(command, "--help")
        assert result.returncode == 0, command
        assert f"stepscope {command}" in result.stdout


def test_show_and_load_agree(run_directory):
    recorded = stepscope.load(run_directory)
    assert shown(run_directory) == shown(recorded.directory) == recorded.summary()
    assert cli("show", run_directory, env={"LC_ALL": "C"}).stdout == str(recorded)


def on_a_terminal(*words, **variables):
    ours, theirs = pty.openpty()
    subprocess.run([PROGRAM, *words], stdout=theirs, env={"TERM": "xterm", **variables}, check=True)
    os.close(theirs)
    try:
        return os.read(ours, 2**16).decode()
    finally:
        os.close(ours)


def test_colour_is_for_terminals_and_a_runs_text_cannot_drive_one(run_directory):
    coloured = on_a_terminal("show", run_directory)
    assert "\x1b[32mfinished" in coloured
    assert "\\x1b[2Jwipe" in coloured
    assert "\x1b" not in on_a_terminal("show", run_directory, NO_COLOR="1")
    assert "\x1b" not in cli("show", run_directory).stdout


def overwrite_log(directory, start):
    (log,) = directory.glob("*/*.steplog")
    log.write_bytes(start + log.read_bytes()[len(start) :])
    return directory


@pytest.mark.parametrize(
    ("make", "cause", "remedy"),
    [
        (lambda d: d / "absent", "does not exist", "pass the directory"),
        (lambda d: ROOT / "README.md", "is a file, not a run", "pass the directory"),
        (lambda d: ROOT / "docs", "holds no stepscope run", "pass the directory"),
        (lambda d: overwrite_log(d, b"step,loss"), "is not a stepscope log", "move it"),
        (lambda d: overwrite_log(d, b"stepscope\n\x63\0"), "format version 99", "upgrade"),
    ],
)
def test_an_unreadable_run_gets_one_line(run_directory, make, cause, remedy):
    path = make(run_directory)
    with pytest.raises(ValueError, match=f"{cause}.*; {remedy}") as caught:
        stepscope.load(path)
    result = cli("show", path)
    assert (result.returncode, result.stdout, result.stderr) == (
        2,
        "",
        f"stepscope: {caught.value}\n",
    )


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "no command"),
        (["shwo"], "unknown command 'shwo'"),
        (["--jason"], "unknown option '--jason'"),
        (["show"], "missing DIR"),
        (["show", ".", "--jason"], "unknown option '--jason'"),
        (["compare", "a", "b", "c"], "unexpected argument 'c'"),
        (["demo", "--jason"], "--jason"),
    ],
)
def test_bad_usage_gets_one_line(words, cause):
    result = cli(*words)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert cause in line
    assert line.endswith("--help'")


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scan_steps": 3}, "unknown option 'scan_steps'; the options are .*scan_step"),
        ({"scan_step": 0}, "scan_step cannot be 0; give"),
        ({"finish_timeout_s": "soon"}, "finish_timeout_s cannot be 'soon'; give"),
        ({"config": 5}, "config cannot be"),
    ],
)
def test_a_wrong_option_raises_at_set_up(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        stepscope.start(tmp_path, **options)
    with pytest.raises(ValueError, match=message):
        StepscopeCallback(**options)
    assert list(tmp_path.iterdir()) == []


def test_other_wrong_arguments(run_directory, monkeypatch):
    for message, call in {
        "is a file; name a directory": lambda: stepscope.start(ROOT / "README.md" / "a"),
        "resume_from_step cannot be -1": lambda: stepscope.start(
            run_directory, resume_from_step=-1
        ),
        "at most 64 levels": lambda: stepscope.start(run_directory, config=nested(500)),
        "over 4 MiB": lambda: stepscope.start(run_directory, config={"a": "x" * 2**22}),
        "no series 'los'; choose from loss": lambda: stepscope.load(run_directory).series("los"),
        "rank 3 recorded nothing": lambda: stepscope.load(run_directory).series("loss", rank=3),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    with stepscope.start(run_directory) as run:
        with pytest.raises(ValueError, match="cannot watch a str"):
            run.watch("model")
        with pytest.raises(ValueError, match="a list is not an optimizer"):
            run.watch(tiny.model(), [])
    monkeypatch.setenv("STEPSCOPE_SCAN_STEP", "five")
    with pytest.raises(ValueError, match="STEPSCOPE_SCAN_STEP cannot be 'five'"):
        stepscope.start(run_directory)


def test_recording_and_reading_import_no_torch(tmp_path):
    source = """
        with stepscope.start(sys.argv[1]) as run, run.step():
            run.log({"a": {"b": 1}})
            run.count_tokens(real=3)
        summary = stepscope.load(sys.argv[1]).summary()
        print(summary["tokens"]["real"], {"torch", "numpy"} & set(sys.modules))
    """
    assert run_script(source, tmp_path).stdout == "3 set()\n"


def test_a_missing_framework_names_the_extra():
    result = run_script("sys.modules['transformers'] = None; import stepscope.hf")
    assert result.stderr.endswith("install stepscope with its [hf] extra\n")


def test_the_demo_learns_on_the_native_tap(tmp_path):
    result = cli("demo", "--steps", "6", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    recorded = stepscope.load(tmp_path / "runs" / "demo")
    assert str(recorded) in result.stdout
    assert recorded.summary()["memory"]["method"] == "allocator"
    losses = recorded.series("loss")[1]
    assert losses[-1] < losses[0]


def test_the_cpp_example(tmp_path):
    subprocess.run([ROOT / "build/dev/tests/cpp/cpp_trainer/cpp_trainer", tmp_path], check=True)
    summary = shown(tmp_path)
    assert (summary["steps"]["count"], summary["tokens"]["real"]) == (200, 200 * 64)
    held = {name: size for name, size in summary["memory"]["at_peak_bytes"].items() if size}
    assert held == {"parameters": 4 * 128**2, "gradients": 4 * 128**2, "activations": 4 * 64 * 128}
    losses = stepscope.load(tmp_path).series("loss")[1]
    assert losses[-1] < losses[0] / 2
