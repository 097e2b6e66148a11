import csv
import datetime
import io
import json
import math
import os
import subprocess

import pytest
import torch
import yaml

import stepscope
import tiny
from programs import cli, shown, strict_json
from stepscope.hf import StepscopeCallback


def exported(directory, form, *more, **options):
    result = cli("export", directory, "--to", form, *more, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_csv_and_jsonl_have_a_row_for_each_step(tmp_path, clock):
    network = tiny.model()
    network.lm_head.register_forward_hook(lambda *_: clock.sleep(0.5))
    optimizer = torch.optim.SGD(network.parameters())
    names = ["=cmd|' /C calc'!A0", 'a,"b"\nc', "rank"]
    with stepscope.start(tmp_path) as run:
        run.watch(network, optimizer)
        for step in (1, 2, 3):
            tiny.train_step(network, optimizer, tiny.batch(length=8 * step))
            run.log({names[step - 1]: -step, "loss": [1, math.nan, math.inf][step - 1]})

    exported(tmp_path, "csv", "-o", tmp_path / "steps.csv")
    rows = list(csv.DictReader((tmp_path / "steps.csv").open(newline="")))
    assert [
        (r["step"], r["forward_s"], r["real_tokens"], r["tokens_per_second"]) for r in rows
    ] == [(str(step), "0.5", str(32 * step), str(64 * step)) for step in (1, 2, 3)]
    assert [row["'" + names[0]] for row in rows] == ["-1", "", ""]
    assert (rows[1][names[1]], rows[2]["logged/rank"], rows[2]["rank"]) == ("-2", "-3", "0")
    assert [row["loss"] for row in rows] == ["1", "nan", "inf"]
    assert int(rows[2]["peak_bytes"]) == shown(tmp_path)["memory"]["peak_bytes"]

    lines = [strict_json(line) for line in exported(tmp_path, "jsonl").splitlines()]
    assert [line["peak_bytes"] for line in lines] == [int(row["peak_bytes"]) for row in rows]
    assert [line["loss"] for line in lines] == [1, "NaN", "Infinity"]
    assert lines[0][names[0]] == -1


def test_the_estimator_gets_a_row_for_each_run(tmp_path):
    for name, network in (
        ("a", tiny.model(num_key_value_heads=1)),
        ("b", tiny.with_lora(tiny.model("gpt2"))),
    ):
        tiny.trainer(tmp_path / name, [StepscopeCallback()], network, max_steps=2).train()
    header, first, second = csv.reader(
        io.StringIO(exported(tmp_path / "a", "estimator", tmp_path / "b"))
    )
    assert ",".join(header) == (
        "model_arch,model_hidden_size,model_intermediate_size,model_num_attn_heads,"
        "model_num_hidden_layers,model_num_key_value_heads,method,gpu_model,number_gpus,"
        "batch_size,seq_len,tokens_per_second,memory,memory_act"
    )
    assert first[:11] == ["LlamaForCausalLM", "32", "64", "2", "2", "1", "full", "", "1", "2", "16"]
    assert second[:7] == ["GPT2LMHeadModel", "32", "", "2", "2", "2", "lora"]
    summary = shown(tmp_path / "a")
    assert list(map(float, first[11:])) == [
        summary["tokens"]["per_second"],
        summary["memory"]["peak_bytes"],
        summary["memory"]["max_bytes"]["activations"],
    ]


def test_timing_records_are_appended_and_exported_in_fms_form(tmp_path):
    log = tmp_path / "training_logs.jsonl"
    log.write_text('{"data": {"step": 1}, "name": "training_loss"}')  # With no final newline.
    options = {
        "max_steps": 2,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "eval_dataset": tiny.examples(2),
    }
    trainer = tiny.trainer(tmp_path, [StepscopeCallback(timing_log=log)], **options)
    before = datetime.datetime.now()
    runtime = trainer.train().metrics["train_runtime"]

    lines = log.read_text().splitlines()
    _, timing, total = map(json.loads, lines)
    assert (timing["name"], total["name"]) == ("training_timing", "total_runtime")
    assert list(total["data"]) == ["end_time", "start_time", "total_duration_seconds"]
    assert list(timing["data"]) == [
        *list(total["data"])[:2],
        "timestamp",
        "total_duration_seconds",
        "train_runtime",
    ]
    start, end = (
        datetime.datetime.fromisoformat(timing["data"][f"{key}_time"]) for key in ("start", "end")
    )
    assert before <= start <= end <= datetime.datetime.now()
    assert timing["data"]["total_duration_seconds"] == (end - start).total_seconds()
    assert timing["data"]["train_runtime"] == runtime

    text = exported(tmp_path, "timing").splitlines()
    assert text[3:] == lines[1:]
    assert all(line == json.dumps(json.loads(line), sort_keys=True) for line in text)
    history = trainer.state.log_history
    assert [
        (r["name"], r["data"]["step"], r["data"]["epoch"], r["data"]["value"])
        for r in map(json.loads, text[:3])
    ] == [
        ("training_loss", 1, 0.06, history[0]["loss"]),
        ("training_loss", 2, round(2 / 16, 2), history[1]["loss"]),
        ("validation_loss", 2, round(2 / 16, 2), history[2]["eval_loss"]),
    ]

    times = [
        json.loads(exported(tmp_path, "timing", env={"TZ": zone}).splitlines()[-1])
        for zone in ("UTC0", "JST-9")
    ]
    utc, tokyo = (datetime.datetime.fromisoformat(record["data"]["end_time"]) for record in times)
    assert tokyo - utc == datetime.timedelta(hours=9)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "missing --to FORMAT; the formats are csv"),
        (["--to", "xls"], "unknown format 'xls'; the formats are csv"),
        (["--to", "scanner"], "no step of this run was scanned"),
        (["--to", "csv", "--step", "3"], "--step goes with --to scanner only"),
        (["--to", "csv", "nowhere"], "does not exist"),
        (["--to", "csv", "-o", "absent/steps.csv"], "cannot write 'absent/steps.csv'"),
    ],
)
def test_a_wrong_export_gets_one_line(tmp_path, words, message):
    stepscope.start(tmp_path).close()
    result = cli("export", tmp_path, *words, cwd=tmp_path)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr


@pytest.mark.parametrize("packed", [False, True])
def test_the_yaml_file_reads_back_and_is_never_overwritten(tmp_path, monkeypatch, packed):
    def git(*words):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *words]
        return subprocess.check_output(command, text=True, env={"PATH": os.environ["PATH"]}).strip()

    monkeypatch.chdir(tmp_path)
    git("init", "--quiet")
    git("commit", "--allow-empty", "--quiet", "--message", "empty")
    if packed:
        git("pack-refs", "--all")
    config = {
        "rate": 1e-5,
        "large": 1e22,
        "no": "no",
        "1": ["1.0", None, True, {"a: b": "#c\n", "empty": {}}, [[]]],
        "text": "données 実験 🙂 \x7f\x85\u2028—",
    }
    with stepscope.start("runs", config=config | {"hub_token": "s3cr3t"}) as run:
        pass
    stepscope.start("runs", config={"rate": 1}, resume_from_step=0).close()

    name = run.directory.name
    first = yaml.safe_load((run.directory / f"config-{name}.yaml").read_text())
    assert first["config"] == config | {"hub_token": "[redacted]"}
    assert first["environment"] == shown("runs")["environment"]
    assert first["environment"]["git_commit"] == git("rev-parse", "HEAD")
    assert first["environment"]["packages"]["torch"] == torch.__version__
    assert first["environment"]["hardware"]["cores"] == len(os.sched_getaffinity(0))
    assert first["command"] == shown("runs")["command"]
    assert yaml.safe_load((run.directory / f"config-{name}-attempt2.yaml").read_text())[
        "config"
    ] == {"rate": 1}
