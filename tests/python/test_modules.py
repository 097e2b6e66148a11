"""Time and memory by module, in scanned steps."""

import copy
import pickle

import pytest
import torch

import stepscope
import tiny
from programs import cli, gaps_of
from stepscope.hf import StepscopeCallback

VOCABULARY = 3000
LOGITS_BYTES = 4 * 32 * VOCABULARY * 4


def train(directory, network, batches, **options):
    optimizer = torch.optim.AdamW(p for p in network.parameters() if p.requires_grad)
    with stepscope.start(directory, quiet=True, **options) as run:
        run.watch(network, optimizer)
        losses = [tiny.train_step(network, optimizer, inputs) for inputs in batches]
    return stepscope.load(directory).summary(), losses


def by_module(summary):
    return {entry["module"]: entry for entry in summary["scans"][0]["modules"]}


def test_blocks_made_in_the_loss_and_in_backward_are_named(tmp_path):
    summary, _ = train(tmp_path, tiny.model(vocab_size=VOCABULARY), [tiny.batch()] * 7)
    blocks = summary["memory"]["largest"]
    assert sorted((b["phase"], b["category"]) for b in blocks[:3]) == [
        ("backward", "temporaries"),
        ("backward", "temporaries"),
        ("forward", "activations"),
    ]
    for block in blocks[:3]:
        assert (block["bytes"], block["module"], block["dtype"]) == (
            LOGITS_BYTES,
            "(loss)",
            "float32",
        )
        assert block["shape"] in ([4, 32, VOCABULARY], [128, VOCABULARY])
    weights = [b for b in blocks[3:] if b["category"] in ("parameters", "optimizer")]
    assert {b["module"] for b in weights} == {"lm_head", "model.embed_tokens"}
    assert all(b["shape"] == [VOCABULARY, 32] for b in weights)
    assert "memory.modules" not in gaps_of(summary)
    assert "(loss)" in cli("show", tmp_path).stdout


@pytest.mark.parametrize("variant", ["plain", "lora", "checkpointing", "reentrant"])
def test_modules_add_up_to_the_peak_and_the_scan_changes_nothing(tmp_path, variant):
    def build():
        network = tiny.model()
        if variant in ("checkpointing", "reentrant"):
            network.activation_checkpointing_enable({"use_reentrant": variant == "reentrant"})
        return tiny.with_lora(network) if variant == "lora" else network

    batches = [tiny.batch()] * 3
    plain, plain_losses = train(tmp_path / "a", build(), batches, scan_step=99)
    scanned, losses = train(tmp_path / "b", network := build(), batches, scan_step=2)
    assert losses == plain_losses
    assert scanned["memory"]["at_peak_bytes"] == plain["memory"]["at_peak_bytes"]
    modules = by_module(scanned)
    assert sum(sum(m["at_peak_bytes"].values()) for m in modules.values()) == pytest.approx(
        plain["memory"]["peak_bytes"], abs=64
    )
    inner = network.get_base_model() if variant == "lora" else network
    for name, module in inner.named_modules():
        if isinstance(module, torch.nn.Linear):
            assert modules[name]["at_peak_bytes"]["parameters"] == module.weight.nbytes


def test_time_goes_to_the_module_that_took_it_in_both_passes(tmp_path, clock):
    class Slow(torch.autograd.Function):
        @staticmethod
        def forward(context, x, seconds):
            clock.sleep(seconds)
            context.seconds = seconds
            return x + 1

        @staticmethod
        def backward(context, gradient):
            clock.sleep(10 * context.seconds)
            return gradient, None

    class Layer(torch.nn.Linear):
        def forward(self, x):
            return Slow.apply(super().forward(x), self.out_features)

    network = torch.nn.Sequential(Layer(2, 1), torch.nn.Sequential(Layer(1, 2)))
    optimizer = torch.optim.SGD(network.parameters())
    with stepscope.start(tmp_path, quiet=True, scan_step=1) as run:
        run.watch(network, optimizer)
        for _ in range(2):
            Slow.apply(network(torch.ones(2)), 4).sum().backward()
        optimizer.step()
    modules = by_module(stepscope.load(tmp_path).summary())
    times = {
        name: (m["forward_s"], m["backward_s"]) for name, m in modules.items() if m["forward_s"]
    }
    assert times == {"0": (2, 20), "1.0": (4, 40), "(loss)": (8, 80)}


def test_a_peak_that_was_not_scanned_names_the_step_to_scan(tmp_path):
    batches = [tiny.batch(length=64 if step == 7 else 16) for step in range(1, 9)]
    summary, _ = train(tmp_path / "a", tiny.model(), batches)
    assert "scan_step=7" in gaps_of(summary)["memory.modules"]
    assert {block["module"] for block in summary["memory"]["largest"]} == {None}
    again, _ = train(tmp_path / "b", tiny.model(), batches, scan_step=7)
    assert all(block["module"] for block in again["memory"]["largest"])
    assert [b["bytes"] for b in again["memory"]["largest"]] == [
        b["bytes"] for b in summary["memory"]["largest"]
    ]


def test_the_trainer_is_scanned_with_accumulation(tmp_path):
    callback = StepscopeCallback(quiet=True, scan_step=2)
    tiny.trainer(tmp_path, [callback], max_steps=3, gradient_accumulation_steps=2).train()
    modules = by_module(stepscope.load(tmp_path).summary())
    projection = modules["model.layers.1.mlp.up_proj"]
    assert projection["backward_s"] > 0
    assert projection["at_peak_bytes"]["gradients"] == 32 * 64 * 4


def test_a_model_copies_and_pickles_inside_a_scan_and_an_error_leaves_no_hook(tmp_path):
    before = torch.nn.Module._call_impl
    network = tiny.model()
    with stepscope.start(tmp_path, quiet=True, scan_step=1) as run:
        run.watch(network)
        loss = network(**tiny.batch()).loss
        for twin in (copy.deepcopy(network), pickle.loads(pickle.dumps(network))):
            assert torch.equal(twin.lm_head.weight, network.lm_head.weight)
        loss.backward()
        assert torch.nn.Module._call_impl is before
        with pytest.raises(IndexError):
            network(torch.tensor([[10**6]]))
        assert torch.nn.Module._call_impl is before


def test_parts_that_were_compiled_earlier_are_not_compiled_again(tmp_path):
    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    graphs, network = [], tiny.model()
    network.loss_function = torch.compile(network.loss_function, backend=backend)
    network(**tiny.batch()).loss.backward()
    before = len(graphs)
    summary, _ = train(tmp_path, network, [tiny.batch()] * 3, scan_step=2)
    assert len(graphs) == before > 0
    assert "lm_head" in by_module(summary)


def test_a_compiled_model_is_left_alone_with_a_gap(tmp_path):
    network = torch.nn.Sequential(torch.compile(torch.nn.Linear(2, 2), backend="eager"))
    optimizer = torch.optim.SGD(network.parameters())
    with stepscope.start(tmp_path, quiet=True, scan_step=1) as run:
        run.watch(network, optimizer)
        network(torch.ones(2)).sum().backward()
        optimizer.step()
    summary = stepscope.load(tmp_path).summary()
    assert summary["scans"] == []
    assert "torch.compile" in gaps_of(summary)["memory.modules"]
