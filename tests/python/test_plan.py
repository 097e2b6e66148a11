"""Predictions against real training, measured by the allocator."""

import json

import pytest
import torch
import transformers

import stepscope
import tiny
from programs import cli, run_script, strict_json
from stepscope import _core
from stepscope._commands import plan as plan_command

LENGTH = 96
SIZES = {
    "llama": {"hidden_size": 128, "intermediate_size": 256, "num_key_value_heads": 1},
    "gpt2": {"n_embd": 128},
    "bert": {"hidden_size": 128, "intermediate_size": 256},
    "t5": {"d_model": 128, "d_ff": 256},
}


def saved(directory, architecture="llama"):
    network = tiny.model(architecture, vocab_size=1000, **SIZES[architecture])
    network.config.architectures = [type(network).__name__]
    network.config.save_pretrained(directory)
    return network


@pytest.fixture
def plan(tmp_path, capsys):
    def predict(*words):
        words = ["--model", tmp_path, "--seq-len", LENGTH, "--json", *words]
        capsys.readouterr()
        assert plan_command.main([str(word) for word in words]) == 0
        return strict_json(capsys.readouterr().out)

    return predict


def measured(directory, network, rows, make_optimizer=torch.optim.AdamW):
    optimizer = make_optimizer([p for p in network.parameters() if p.requires_grad], lr=1e-3)
    with stepscope.start(directory, quiet=True) as run:
        run.watch(network, optimizer)
        for _ in range(2):
            tiny.train_step(network, optimizer, tiny.batch(rows=rows, length=LENGTH))
    return stepscope.load(directory).summary()["memory"]


def assert_close(predicted, memory):
    print(f"off by {predicted['peak_bytes'] / memory['peak_bytes'] - 1:+.3%}")
    assert predicted["peak_bytes"] == pytest.approx(memory["peak_bytes"], rel=0.02)
    assert predicted["at_peak_bytes"] == pytest.approx(
        memory["at_peak_bytes"], abs=0.02 * memory["peak_bytes"]
    )
    assert sum(predicted["at_peak_bytes"].values()) == predicted["peak_bytes"]


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("architecture", SIZES)
@pytest.mark.parametrize(
    ("rows", "lora", "checkpointing"), [(1, False, False), (8, True, False), (4, False, True)]
)
def test_the_peak_is_within_two_percent(tmp_path, plan, architecture, rows, lora, checkpointing):
    network = saved(tmp_path, architecture)
    words = ["--batch-size", rows]
    if checkpointing:
        network.activation_checkpointing_enable({"use_reentrant": False})
        words += ["--gradient-checkpointing"]
    if lora:
        network = tiny.peft.get_peft_model(network, tiny.peft.LoraConfig(r=8))
        words += ["--lora-rank", 8]
    assert_close(plan(*words), measured(tmp_path / "run", network, rows))


@pytest.mark.parametrize("optimizer", ["sgd", "adafactor"])
def test_other_dtypes_and_optimizers(tmp_path, plan, optimizer):
    def adafactor(parameters, lr):
        return transformers.Adafactor(parameters, lr, scale_parameter=False, relative_step=False)

    network = saved(tmp_path).to(torch.bfloat16)
    make = torch.optim.SGD if optimizer == "sgd" else adafactor
    predicted = plan("--batch-size", 4, "--dtype", "bfloat16", "--optimizer", optimizer)
    assert_close(predicted, measured(tmp_path / "run", network, 4, make))


def test_the_largest_batch_fits_and_the_next_does_not(tmp_path, plan):
    network = saved(tmp_path)
    predicted = plan("--memory", "40MB")
    largest = predicted["max_batch_size"]
    assert predicted["batch_size"] == largest
    assert measured(tmp_path / "a", network, largest)["peak_bytes"] <= 40e6
    assert measured(tmp_path / "b", network, largest + 1)["peak_bytes"] > 40e6
    assert plan("--memory", "1MiB")["max_batch_size"] == 0


@pytest.mark.parametrize("limit", [999, 1000, 1001, 1507, 10**6, 10**8 + 3])
def test_the_search_is_exact_and_short_across_a_bend(limit):
    def peak(size):
        tried.append(size)
        return max(1000, 500 + 7 * size)

    tried = []
    assert _core.largest_batch_size(limit, peak) == ((limit - 500) // 7 if limit >= 1000 else 0)
    assert len(tried) <= 12


def test_shards_divide_the_weights_and_add_the_gathered_layers(tmp_path, plan):
    network = saved(tmp_path)
    whole, shard = plan("--batch-size", 8), plan("--batch-size", 8, "--fsdp-shards", 4)
    weights = sum(p.nbytes for p in network.parameters())
    # The peak is in the loss, when the last of its two layers is gathered and the first is not.
    first = sum(p.nbytes for p in network.model.layers[0].parameters())
    assert shard["at_peak_bytes"]["parameters"] == pytest.approx(1.25 * weights - first, rel=1e-3)
    assert shard["at_peak_bytes"]["optimizer"] == pytest.approx(2 * weights / 4, rel=1e-3)
    assert shard["at_peak_bytes"]["activations"] == whole["at_peak_bytes"]["activations"]


def test_eight_billion_parameters_need_under_a_gigabyte(tmp_path):
    transformers.LlamaConfig(
        vocab_size=128256, intermediate_size=14336, num_key_value_heads=8
    ).save_pretrained(tmp_path)
    result = run_script(
        """
        from stepscope._commands.plan import main
        main(["--model", sys.argv[1], "--batch-size=1", "--seq-len=2048", "--dtype=bfloat16"])
        print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
        """,
        tmp_path,
    )
    assert "8,030,261,248 parameters" in result.stdout, result.stderr
    assert "15.0 GiB" in result.stdout  # Two bytes each.
    assert "Not modelled for a GPU" in result.stdout
    assert int(result.stdout.split()[-1]) * 1024 < 1e9


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "--batch-size, --memory or both"),
        (["--batch-size", "0"], "a number from 1"),
        (["--memory", "80"], "such as 80GiB"),
        (["--batch-size", "1", "--lora-targets", "q_proj"], "needs --lora-rank"),
    ],
)
def test_bad_usage_is_one_line(words, cause):
    result = cli("plan", "--model", "unread", "--seq-len", 8, *words)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert cause in result.stderr


def test_a_model_that_cannot_be_planned_is_refused(tmp_path, plan):
    with pytest.raises(ValueError, match="cannot read the configuration"):
        plan("--batch-size", 1)
    transformers.ViTConfig().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="as a language model"):
        plan("--batch-size", 1)
    saved(tmp_path)
    with pytest.raises(ValueError, match="--lora-targets"):
        plan("--batch-size", 1, "--lora-rank", 4, "--lora-targets", "nothing")


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"num_hidden_layers": 10**6}, "1,000,000, and plan takes up to 1,000 layers"),
        ({"vocab_size": "many"}, "field 'vocab_size'.*expected int"),
        ({"architectures": ["LlamaForTokenClassification"]}, "is a LlamaForTokenClassification"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantized by gptq"),
    ],
)
def test_a_configuration_is_refused_with_the_whole_cause(tmp_path, plan, setting, cause):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **setting}))
    with pytest.raises(ValueError, match=cause):
        plan("--batch-size", 1)


def test_targets_with_spaces_all_get_adapters(tmp_path, plan):
    saved(tmp_path)
    predicted = plan("--batch-size", 1, "--lora-rank", 4, "--lora-targets", "q_proj, o_proj")
    assert predicted["model"]["trainable_parameters"] == 2 * 2 * 4 * (128 + 128)


def test_experts_in_float32(tmp_path, plan):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 64, "head_dim": 16, "vocab_size": 1000}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_experts": 8}
    config = transformers.Qwen3MoeConfig(num_experts_per_tok=2, **sizes, **counts)
    config.save_pretrained(tmp_path)
    network = transformers.Qwen3MoeForCausalLM(config)
    assert_close(plan("--batch-size", 4), measured(tmp_path / "run", network, 4))


def test_a_t5_whose_output_layer_is_not_tied(tmp_path, plan):
    network = saved(tmp_path, "t5")
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tie_word_embeddings": False}))
    assert plan("--batch-size", 1)["model"]["parameters"] == network.num_parameters() + 1000 * 128
