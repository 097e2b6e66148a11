"""A steady step runs no Python of ours, and what it saves on changes no figure."""

import math
import random
import time
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import stepscope
import tiny
from frames import Frames, our_frames
from programs import run_script
from stepscope._torch import compat
from stepscope.hf import StepscopeCallback

IDS = torch.randint(3, 9, (2, 8))
POSITIONS = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]] * 2)


class Takes(nn.Module):
    """Any batch, as a transformers decoder with 3 for its pad id would."""

    def __init__(self):
        super().__init__()
        self.config = transformers.LlamaConfig(pad_token_id=3)
        self.layer = nn.Linear(4, 4)

    def can_generate(self):
        return True

    def forward(self, x=None, *more, **named):
        return self.layer(torch.ones(4)).sum()


def train(network, optimizer, call):
    call(network).backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize(("has_lora", "accumulation"), [(False, 1), (True, 2)])
def test_a_trainers_step_that_logs(tmp_path, has_lora, accumulation):
    frames = Frames()

    class Counting(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            {4: frames.start, 6: frames.stop}.get(state.global_step, list)()

    network = tiny.with_lora(tiny.model()) if has_lora else tiny.model()
    callbacks = [StepscopeCallback(quiet=True, scan_step=2), Counting()]
    settings = {"max_steps": 7, "gradient_accumulation_steps": accumulation}
    trainer = tiny.trainer(tmp_path, callbacks, network, **settings)
    trainer.train()
    assert frames == []
    logs = trainer.state.log_history[:7]
    assert all("stepscope/tokens_per_second" in log for log in logs)
    recorded = stepscope.load(tmp_path)
    assert list(recorded.series("loss")[1]) == [log["loss"] for log in logs]
    assert recorded.summary()["tokens"]["real"] == 7 * accumulation * 2 * 16


@pytest.mark.parametrize(
    "call",
    [
        lambda network: network(IDS),
        lambda network: network(torch.ones(2, 3, 4), IDS[:, 0]),
        lambda network: network({"input_ids": IDS, "labels": IDS}),
        lambda network: network(input_ids=IDS, labels=IDS, position_ids=POSITIONS, use_cache=False),
        lambda network: network(pixel_values=torch.ones(2, 3, 4), labels=IDS[:, 0]),
    ],
)
def test_a_plain_loops_step(tmp_path, call):
    network = Takes()
    optimizer = torch.optim.AdamW(network.parameters())
    loader = torch.utils.data.DataLoader(range(9))
    with stepscope.start(tmp_path, quiet=True) as run:
        run.watch(network, optimizer)
        for _ in range(2):
            with our_frames() as frames:
                for _ in loader:
                    with run.step():
                        train(network, optimizer, call)
                    with run.phase("logging"):
                        run.log({"loss": network.layer.bias.sum(), "rate": 0.1})
    assert frames == []
    assert stepscope.load(tmp_path).summary()["steps"]["count"] == 18


def test_a_daemon_thread_may_be_inside_a_wrapper_at_exit(tmp_path):
    source = """
        import threading, torch
        network = torch.nn.Identity()
        network.forward = lambda x: [time.sleep(0.0001) for _ in iter(int, 1)]
        stepscope.start(sys.argv[1], quiet=True).watch(network)
        threading.Thread(target=network, args=[None], daemon=True).start()
        time.sleep(0.05)
        """
    result = run_script(source, tmp_path)
    assert (result.returncode, result.stderr) == (0, "")


def random_batch(draw):
    def grid(*values):
        rows = [[draw.choice(values) for _ in range(6)] for _ in range(3)]
        return (
            torch.tensor(rows) if draw.random() < 0.7 else torch.tensor(rows).t().contiguous().t()
        )

    parts = {
        "attention_mask": grid(0, 1, 1).to(draw.choice([torch.bool, torch.int32, torch.int64])),
        "labels": grid(-100, -100, 5),
        "position_ids": grid(0, 0, 1, 2),
        "cu_seq_lens_q": torch.tensor([0, 4, 4, 18], dtype=torch.int32),
        "token_type_ids": grid(0, 1),
        "weights": torch.ones(3),
        "features": torch.ones(3, 2),
    }
    first = draw.choice([{"input_ids": grid(3, 3, 4)}] * 4 + [{"x": grid(3, 4)}, {}])
    return first | {name: part for name, part in parts.items() if draw.random() < 0.55} | {"n": 1}


def test_the_core_counts_a_batch_as_python_does(tmp_path):
    class Subclass(torch.Tensor):
        """The core reads none of these, and Python counts them with torch's operators."""

    def steps(name, convert):
        draw, network = random.Random(0), tiny.model(pad_token_id=3)
        network.forward = lambda **_: network.model.norm.weight.sum()
        optimizer = torch.optim.SGD(network.parameters())
        with stepscope.start(tmp_path / name, quiet=True, scan_step=1) as run:
            run.watch(network, optimizer)
            with our_frames() as frames:
                for _ in range(200):
                    batch = {key: convert(value) for key, value in random_batch(draw).items()}
                    train(network, optimizer, lambda model, batch=batch: model(**batch))
        recorded = stepscope.load(tmp_path / name)
        return recorded.steps(), recorded.summary()["flops"]["total"], frames.count("count_batch")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("stepscope._torch.flops.estimator._why_not_traced", lambda _: "no")
        native, flops, in_python = steps("core", lambda value: value)
        expected, expected_flops, _ = steps(
            "python", lambda v: v.as_subclass(Subclass) if torch.is_tensor(v) else v
        )
    assert in_python < 150
    assert flops == expected_flops > 0
    for key in ("samples", "slots", "real_tokens", "supervised_tokens"):
        assert native[key] == expected[key], key
        assert len(set(native[key])) > 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int32])
def test_a_logged_scalar_is_its_item(tmp_path, dtype):
    numbers = torch.tensor([0, -1.5, 3e-7, 6.2e-5, 65504, math.inf, -math.inf, math.nan]).to(dtype)
    scalars = [*numbers, torch.tensor(2j).conj().imag]
    with stepscope.start(tmp_path, quiet=True) as run:
        for step, scalar in enumerate(scalars):
            run.log({"x": scalar}, step)
    logged = stepscope.load(tmp_path).series("x")[1]
    assert list(map(repr, logged)) == [repr(float(scalar)) for scalar in scalars]


@pytest.mark.parametrize("thaw", ["attribute", "method"])
def test_memory_and_flops_follow_a_thaw_after_steps_have_repeated(tmp_path, thaw):
    network = nn.Sequential(nn.Linear(64, 96, bias=False), nn.Linear(96, 32, bias=False))
    first = network[0].weight.requires_grad_(False)
    optimizer = torch.optim.SGD(network.parameters())
    batch = torch.ones(8, 64)
    with stepscope.start(tmp_path, quiet=True) as run:
        run.watch(network, optimizer)
        for step in range(60):
            if step == 20:
                time.sleep(0.6)  # The ledger catches up, and then tells gradients itself.
            elif (step, thaw) == (40, "method"):
                first.requires_grad_()
            elif step == 40:
                first.requires_grad = True
            train(network, optimizer, lambda model: model(batch).sum())
    steps = stepscope.load(tmp_path).steps()
    assert steps["gradients_bytes"] == [4 * 96 * 32] * 40 + [4 * 96 * (32 + 64)] * 20
    one, two = 2 * 8 * 64 * 96, 2 * 8 * 96 * 32
    flops = stepscope.load(tmp_path).summary()["flops"]["total"]
    assert flops == 40 * (one + 2 * two) + 20 * (2 * one + 3 * two)
    assert len(set(steps["peak_bytes"][2:40])) == len(set(steps["peak_bytes"][41:])) == 1


def test_the_flag_that_the_core_reads_is_torchs(monkeypatch):
    monkeypatch.setitem(*compat.compiling_flag(), True)
    assert torch.compiler.is_compiling()


@pytest.mark.parametrize("tracer", ["fx", "jit", "vmap"])
def test_a_tracers_pass_is_not_counted_after_steps_without_one(tmp_path, tracer):
    network, batch = nn.Sequential(nn.Linear(4, 4)), torch.ones(2, 4)
    optimizer = torch.optim.SGD(network.parameters())
    with stepscope.start(tmp_path, quiet=True) as run:
        run.watch(network, optimizer)
        for step in range(3):
            if (step, tracer) == (2, "fx"):
                torch.fx.symbolic_trace(nn.Sequential(network))
            elif (step, tracer) == (2, "jit"):
                torch.jit.trace(network, batch, check_trace=False)
            elif step == 2:
                torch.func.vmap(network)(batch)
            train(network, optimizer, lambda model: model(batch).sum())
    assert stepscope.load(tmp_path).steps()["samples"] == [2, 2, 2]


def test_threads_with_no_work_sleep(tmp_path):
    def wake_ups():
        tasks = list(Path("/proc/self/task").iterdir())
        names = [(task / "comm").read_text().strip() for task in tasks]
        lines = [(task / "status").read_text().split("voluntary_ctxt_switches:") for task in tasks]
        return {name: int(line[1].split()[0]) for name, line in zip(names, lines, strict=True)}

    with stepscope.start(tmp_path, quiet=True) as run:
        run.watch(Takes())
        time.sleep(1.2)
        before = wake_ups()
        time.sleep(2)
        after = wake_ups()
    woken = {name: after[name] - before[name] for name in after if name.startswith("stepscope-")}
    assert woken["stepscope-load"] == 0
    assert woken["stepscope-ask"] <= 1
    assert woken["stepscope-watch"] <= 5
