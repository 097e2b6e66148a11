import json
import subprocess
import sys

from programs import ROOT, shown


def run_example(name, directory):
    command = [sys.executable, ROOT / "examples" / name, directory]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def test_the_plain_loop(tmp_path):
    assert run_example("plain_loop.py", tmp_path).endswith("at step 10; 2560 tokens\n")


def test_the_trainer(tmp_path):
    run_example("trainer.py", tmp_path)
    assert shown(tmp_path)["tokens"]["real"] == 2560
    assert json.loads((tmp_path / "scanner_output.json").read_text())["tps_data"]["tokens"] == 256
