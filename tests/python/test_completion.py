"""Completion, as each real shell does it when Tab is pressed."""

import os
import pty
import re
import select
import shutil
import subprocess
from pathlib import Path

import pytest

from programs import PROGRAM, cli

# Each shell's command line, and what its user puts in the start-up file.
SHELLS = {
    "bash": ("bash --norc -i", 'eval "$(stepscope completion bash)"'),
    "zsh": ("zsh -f -i", 'autoload compinit; compinit -u -D; eval "$(stepscope completion zsh)"'),
    "fish": ("fish --no-config -i", "stepscope completion fish | source"),
}
COMPLETED = {
    "li": "list",
    "list --so": "list --sort",
    "export --to spe": "export --to speedscope",
    "plan --lora-r": "plan --lora-rank",
    "plan --optimizer adaf": "plan --optimizer adafactor",
    "show swe": "show sweep.txt",
    "report --output swe": "report --output sweep.txt",
    "run -- cat swe": "run -- cat sweep.txt",
}


def answers(*words):
    return [line.split("\t")[0] for line in cli(*words).stdout.splitlines()]


def test_every_command_offers_the_options_of_its_help():
    commands = [word for word in answers("--complete=") if not word.startswith("-")]
    assert commands == re.findall(r"^  (\w+)  ", cli("--help").stdout, re.MULTILINE)
    for command in commands:
        text = cli(command, "--help").stdout
        lines = re.findall(r"^  (-\S.*?)(?:  |$)", text, re.MULTILINE)
        documented = set(re.findall(r"--[\w-]+", " ".join(lines)))
        assert set(answers(command, "--complete=")) == documented


def test_another_shell_is_refused():
    assert cli("completion", "/bin/BASH").stdout == cli("completion", "bash").stdout != ""
    assert "the shells are bash, zsh and fish" in cli("completion", "tcsh").stderr


def read_until(terminal, pattern):
    seen = ""
    while not (match := re.search(pattern, seen)):
        assert select.select([terminal], [], [], 60)[0], seen
        seen += os.read(terminal, 4096).decode(errors="replace")
    return match


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes(shell, tmp_path):
    if shutil.which(shell) is None:
        pytest.skip(f"{shell} is not installed")
    (tmp_path / "sweep.txt").touch()
    command, set_up = SHELLS[shell]
    path = f"{Path(PROGRAM).parent}:{os.environ['PATH']}"
    variables = {"PATH": path, "HOME": str(tmp_path), "TERM": "xterm"}
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    words = ["setsid", "--ctty", *command.split()]
    process = subprocess.Popen(words, cwd=tmp_path, env=variables, **streams)
    try:
        os.write(ours, f"{set_up}; bindkey -e; echo RE''ADY\r".encode())
        read_until(ours, "READY")
        for typed, completed in COMPLETED.items():
            # Ctrl-A goes to the start of the line, to print it and not run it.
            os.write(ours, f"stepscope {typed}\t EN''D\x01echo LI''NE \r".encode())
            assert read_until(ours, r"LINE stepscope (.*) END")[1] == completed
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)
