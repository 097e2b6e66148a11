import json
import subprocess
import sys
from pathlib import Path

import pytest
import sentencepiece
import torch
from torchtune.models import llama2

import stepscope
from advice import follow
from programs import PROGRAM, ROOT, shown
from texts import TEXTS

CONFIG = ROOT / "examples" / "torchtune_recipe.yaml"
TUNE = [str(Path(sys.executable).with_name("tune")), "run", "full_finetune_single_device"]
DISK_LOGGER = "metric_logger._component_=torchtune.training.metric_logging.DiskLogger"


def recipe(directory, texts):
    """Saves a tiny model and its data, and returns the model and the command that trains it."""
    (directory / "model").mkdir()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS),
        model_prefix=directory / "model" / "tokenizer",
        model_type="char",
    )
    network = llama2.llama2(128, 2, 2, 2, 32, 128, intermediate_dim=64)
    torch.save(network.state_dict(), directory / "model" / "model.pt")
    (directory / "data.json").write_text(json.dumps([{"text": text} for text in texts]))
    return network, [*TUNE, "--config", CONFIG, "model_dir=model", "data_file=data.json"]


def test_padding_is_mended_by_packing(tmp_path):
    _, command = recipe(tmp_path, ["a" * 60, "a", "a", "a"] * 40)
    command += ["batch_size=4", "gradient_accumulation_steps=1", "tokenizer.max_seq_len=128"]

    def train(directory, **change):
        overrides = [f"{name}={value}" for name, value in change.items()]
        subprocess.run([*command, f"output_dir={directory}", *overrides], cwd=tmp_path, check=True)

    followed = follow("padding", train, tmp_path)
    assert followed.finding["change"] == {"dataset.packed": True}
    assert "run_val_every_n_steps" not in json.dumps(followed.before["findings"])


@pytest.mark.parametrize("supervised", [False, True])
def test_a_recipe_on_the_cpu(tmp_path, supervised):
    network, command = recipe(tmp_path, TEXTS)
    command.append("output_dir=out")
    if supervised:
        command = [PROGRAM, "run", "-o", "out", "--", *command, DISK_LOGGER]
    subprocess.run([*command, "optimizer.lr=0.5"], cwd=tmp_path, check=True)

    summary = shown(tmp_path / "out")
    tokenizer = llama2.llama2_tokenizer(str(tmp_path / "model" / "tokenizer.model"))
    real = sum(len(tokenizer.encode(text, add_bos=True, add_eos=True)) for text in TEXTS)
    assert (summary["status"], summary["steps"]["count"], summary["samples"]["count"]) == (
        "finished",
        2,
        8,
    )
    assert (summary["tokens"]["real"], summary["tokens"]["supervised"]) == (real, real - len(TEXTS))
    assert summary["tokens"]["slots"] > real
    assert all(summary["time"]["phases_s"][name] > 0 for name in ("data", "forward", "checkpoint"))
    weights = 4 * sum(parameter.numel() for parameter in network.parameters())
    assert summary["memory"]["max_bytes"]["gradients"] == weights
    assert weights <= summary["memory"]["after_init_bytes"] < 1.5 * weights
    if not supervised:
        assert summary["config"]["optimizer"]["lr"] == 0.5
        assert summary["config"]["metric_logger"]["log_dir"] == "out"
        assert list(stepscope.load(tmp_path / "out").series("loss")[0]) == [1, 2]
