import json
import subprocess
import sys

import HFResourceScanner
import pytest
from tuning.config.tracker_configs import TrackerConfigs
from tuning.trackers.tracker_factory import get_tracker

import stepscope
import tiny
from programs import PROGRAM, shown
from stepscope import fms
from stepscope.hf import Scanner
from texts import TEXTS, word_tokenizer


def records_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize(
    "program",
    [
        [sys.executable, "-m", "stepscope.fms"],
        [PROGRAM, "run", "--", sys.executable, "-m", "tuning.sft_trainer"],
    ],
    ids=["module", "supervised"],
)
def test_one_switch_on_the_command_line(tmp_path, program):
    tiny.model().save_pretrained(tmp_path / "model")
    word_tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "data.jsonl").write_text(
        "".join(json.dumps({"input": "a dog", "output": text}) + "\n" for text in TEXTS)
    )
    flags = """
        --model_name_or_path model --training_data_path data.jsonl --output_dir out
        --use_flash_attn false --torch_dtype float32 --bf16 false --use_cpu true
        --per_device_train_batch_size 1 --num_train_epochs 1
        --logging_strategy steps --logging_steps 4
        --trackers stepscope
    """
    subprocess.run([*program, *flags.split()], cwd=tmp_path, check=True)

    out = tmp_path / "out"
    summary, scan = shown(out), json.loads((out / "scanner_output.json").read_text())
    assert (summary["status"], summary["steps"]["count"], summary["samples"]["count"]) == (
        "finished",
        8,
        8,
    )
    assert "additional_metrics/model_load_time" in stepscope.load(out).series_names()
    assert None not in (*scan["time_data"].values(), *scan["mem_data"].values())
    assert scan["metadata"]["checkpoint"] > 0
    assert [r["name"] for r in records_in(out / "training_timing.jsonl")] == [
        "training_timing",
        "total_runtime",
    ]
    assert len(list(tmp_path.glob("out/_stepscope/*"))) == 1

    # The exported losses are those that fms-hf-tuning's own file logger wrote.
    subprocess.run([PROGRAM, "export", out, "--to", "timing", "-o", out / "ours.jsonl"], check=True)
    ours, theirs = records_in(out / "ours.jsonl")[:-2], records_in(out / "training_logs.jsonl")
    for record in (*ours, *theirs):
        assert record["data"].pop("timestamp")
    assert ours == theirs != []


def test_the_tracker_interface(tmp_path):
    fms.register()
    assert get_tracker("file_logger", TrackerConfigs())
    tracker = get_tracker("stepscope", TrackerConfigs(scanner_output_filename="scan.json"))
    tracker.set_params({"gpu": "none"}, name="experiment_metadata")
    tracker.track({"seconds": 2}, stage="loading")
    tiny.trainer(tmp_path, [tracker.get_hf_callback()], max_steps=5).train()
    assert shown(tmp_path)["config"]["experiment_metadata"] == {"gpu": "none"}
    assert list(stepscope.load(tmp_path).series("loading/seconds")[1]) == [2]
    assert json.loads((tmp_path / "scan.json").read_text())["tps_data"]["tokens"] == 32


@pytest.mark.parametrize("lora", [False, True])
def test_both_scanners_agree_where_the_original_is_right(tmp_path, lora):
    scans = []
    for kind in (HFResourceScanner.Scanner, Scanner):
        network = tiny.with_lora(tiny.model()) if lora else tiny.model()
        path = tmp_path / "scan.json"
        tiny.trainer(tmp_path, [kind(output_fmt=str(path))], network, max_steps=6).train()
        scans.append(json.loads(path.read_text()))
    theirs, ours = scans
    for name in ("model", "gradients", "optimizer"):
        assert ours["mem_data"][name] == theirs["mem_data"][name]
    assert ours["tps_data"]["tokens"] == theirs["tps_data"]["tokens"]
    assert ours["metadata"] == theirs["metadata"]
    for part in theirs:
        assert {k: type(v) for k, v in ours[part].items()} == {
            k: type(v) for k, v in theirs[part].items()
        }
