import ast
import json

import pytest
import transformers

import tiny
from programs import cli, shown
from stepscope.hf import Scanner, StepscopeCallback

MOMENTS = [f"{phase}_{end}" for phase in ("fwd", "bwd", "opt") for end in ("begin", "end")]
TIME_KEYS = [
    "pre_train",
    "step_begin_absolute",
    *(f"{moment}_{kind}" for moment in (*MOMENTS, "step_end") for kind in ("absolute", "relative")),
]
MEMORY_KEYS = ["activation", "gradients", "cudamem", "cuda_max_mem", "model", "optimizer"]


def kilobytes(count):
    return f"{count / 1024:.1f} KB"


def test_the_json_has_the_originals_keys_and_right_values(tmp_path, clock):
    class Trainer(transformers.Trainer):
        def save_model(self, *args, **kwargs):
            clock.sleep(7)
            super().save_model(*args, **kwargs)

    network = tiny.model("bert")  # It has no lm_head.
    network.cls.register_forward_hook(lambda *_: clock.sleep(1))
    network.cls.predictions.bias.register_hook(lambda _: clock.sleep(2))
    path = tmp_path / "new" / "scan.json"
    options = {"max_steps": 6, "gradient_accumulation_steps": 2, "optim": "sgd"}
    options |= {"save_strategy": "steps", "save_steps": 6}
    tiny.trainer(tmp_path, [Scanner(3, str(path))], network, kind=Trainer, **options).train()

    scan = json.loads(path.read_text())
    assert list(scan) == ["time_data", "mem_data", "tps_data", "net_data", "metadata"]
    assert (list(scan["time_data"]), list(scan["mem_data"])) == (TIME_KEYS, MEMORY_KEYS)
    assert [type(value) for value in scan["time_data"].values()] == [float] + [int] * 15
    assert [scan["time_data"][f"{moment}_relative"] / 1e9 for moment in MOMENTS] == [
        0,
        4,
        1,
        6,
        6,
        6,
    ]
    assert scan["tps_data"] == {"tokens": 2 * 2 * 16, "tps": 64 / 6}
    assert (scan["net_data"], scan["metadata"]) == ({"summary": {}}, {"checkpoint": 7})
    memory = shown(tmp_path)["memory"]
    assert scan["mem_data"]["gradients"] == kilobytes(4 * network.num_parameters())
    assert scan["mem_data"]["activation"] == kilobytes(memory["max_bytes"]["activations"])
    assert scan["mem_data"]["cuda_max_mem"] == kilobytes(memory["peak_bytes"])
    assert scan["mem_data"]["optimizer"] == "0.0 B"
    assert shown(tmp_path)["scans"] == []  # Following modules would have slowed the step.
    assert cli("export", tmp_path, "--to", "scanner").stdout == path.read_text()


def test_it_prints_or_writes_text(tmp_path, capsys):
    scanners = [Scanner(), Scanner(output_fmt=tmp_path / "scan.txt")]
    tiny.trainer(tmp_path, scanners, tiny.with_lora(tiny.model()), max_steps=8).train()
    text = (tmp_path / "scan.txt").read_text()
    assert capsys.readouterr().out.count(text) == 1
    lines = dict(line.split(":  ") for line in text.splitlines())
    assert list(lines) == [
        *(f"ResourceScanner {name} Data" for name in ("Memory", "Time", "Tokens", "Net")),
        "Scanner metadata",
    ]
    model = shown(tmp_path)["model"]
    assert ast.literal_eval(lines["Scanner metadata"]) == {
        "peft_trainable_params": (model["trainable_parameters"], model["parameters"])
    }


def test_functions_are_called_once_and_all_callbacks_share_one_run(tmp_path):
    calls = []
    two = Scanner(2, lambda data, metadata: calls.append((2, list(data["mem_data"]))))
    three = Scanner(3, lambda time, memory, metadata: calls.append((3, list(time))))
    tiny.trainer(tmp_path, [two, StepscopeCallback(tmp_path / "mine"), three], max_steps=4).train()
    assert sorted(calls) == [(2, MEMORY_KEYS), (3, TIME_KEYS)]
    assert two.time_data["step_end_absolute"] <= three.time_data["step_begin_absolute"]
    assert len(list(tmp_path.rglob("*.steplog"))) == 1
    assert shown(tmp_path / "mine")["tokens"]["real"] == 4 * 2 * 16
    with pytest.raises(ValueError, match="output_fmt must take"):
        Scanner(output_fmt=lambda only: None)


def test_a_target_that_does_not_run_gives_the_nearest_step_and_says_so(tmp_path, capsys):
    late, early = Scanner(50, tmp_path / "late.json"), Scanner(1, tmp_path / "early.json")
    tiny.trainer(tmp_path, [late], max_steps=3, save_strategy="steps", save_steps=3).train()
    assert "step 50 did not run here, so the Scanner took step 3" in capsys.readouterr().err
    tiny.trainer(tmp_path, [early], max_steps=6).train(resume_from_checkpoint=True)
    assert "step 1 did not run here, so the Scanner took step 4" in capsys.readouterr().err
    for name in ("late", "early"):
        scan = json.loads((tmp_path / f"{name}.json").read_text())
        assert None not in (*scan["time_data"].values(), *scan["mem_data"].values())


def test_the_trainers_own_logs_get_our_figures(tmp_path, clock):
    class Integration(transformers.TrainerCallback):
        def on_optimizer_step(self, args, state, control, **kwargs):
            clock.sleep(1 if state.global_step < 2 else 4)

        def on_log(self, *args, logs, **kwargs):
            seen.append(logs["stepscope/tokens_per_second_per_device"])

    seen = []
    trainer = tiny.trainer(
        tmp_path, [Integration(), StepscopeCallback()], max_steps=4, logging_steps=2
    )
    metrics = trainer.train().metrics
    summary = shown(tmp_path)
    assert seen == [32, 8, 12.8]
    assert [entry["stepscope/tokens_per_second"] for entry in trainer.state.log_history] == seen
    assert all(entry["stepscope/peak_memory_bytes"] > 0 for entry in trainer.state.log_history)
    assert metrics["stepscope/tokens_per_second"] == summary["tokens"]["per_second"]
    assert metrics["stepscope/peak_memory_bytes"] == summary["memory"]["peak_bytes"]
