"""Shrinks one of transformers' causal models, and counts its FLOPs both ways."""

import contextlib
import tempfile

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import flop_counter

import stepscope

LENGTHS = (40, 200, 75, 130, 200)
SMALL = {
    "vocab_size vocab_size_per_layer_input": 128,
    "hidden_size d_model n_embd embed_dim word_embed_proj_dim emb_dim embedding_size": 64,
    "intermediate_size ffn_dim n_inner d_ff decoder_ffn_dim ffn_hidden_size dff": 96,
    "intermediate_size_mlp dense_intermediate_size": 96,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size": 32,
    "num_attention_heads n_head n_heads decoder_attention_heads num_key_value_heads": 4,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 4,
    "head_dim v_head_dim kv_lora_rank q_lora_rank": 16,
    "linear_key_head_dim linear_value_head_dim mamba_d_state state_size": 16,
    "linear_num_key_heads linear_num_value_heads": 4,
    "qk_rope_head_dim qk_nope_head_dim rotary_dim": 8,
    "num_experts_per_tok moe_k moe_topk": 2,
    "n_group topk_group first_k_dense_replace": 1,
    "num_hidden_layers n_layer n_layers num_layers decoder_layers": 4,
    # torch counts every pair, so no window may exclude any.
    "sliding_window attention_chunk_size window_size max_position_embeddings n_positions": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def shrunk(kind):
    default = kind()
    given = {}
    for names, value in SMALL.items():
        given |= {name: value for name in names.split() if type(vars(default).get(name)) is int}
    if "qk_rope_head_dim" in given:
        given.pop("head_dim", None)
    for name, part in vars(default).items():
        if isinstance(part, transformers.PretrainedConfig):
            with contextlib.suppress(Exception):
                given[name] = shrunk(type(part)).to_dict()
    return kind(**given)


def grouped_convolution_backward(*args, out_shape=None, **_):
    """torch's formula forgets the groups. Each gradient costs as much as the forward pass."""
    output, inputs, weight, transposed, wanted = args[0], args[1], args[2], args[7], args[10]
    forward = flop_counter.conv_flop_count(inputs, weight, output, transposed)
    return forward * sum(wanted[:2])


def grouped_product(left, right, *_, **__):
    return 2 * torch.Size(left).numel() * right[-1]


def torchs_count(model, batches):
    formulas = {torch.ops.aten.convolution_backward: grouped_convolution_backward}
    formulas[torch.ops.aten._grouped_mm] = grouped_product
    with (
        sdpa_kernel(SDPBackend.MATH),
        flop_counter.FlopCounterMode(display=False, custom_mapping=formulas) as counter,
    ):
        for batch in batches:
            model(**batch).loss.backward()
    return counter.get_total_flops()


def prepare(name):
    """Raises if it does not train. The function returned gives our count over torch's, or None."""
    torch.manual_seed(0)
    config = shrunk(transformers.CONFIG_MAPPING[name])
    config.use_cache = False
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > 30e6:
        raise ValueError("it did not shrink")
    model = transformers.AutoModelForCausalLM.from_config(config).float().train()
    ids = [torch.randint(10, 90, (2, length)) for length in LENGTHS]
    batches = [{"input_ids": each, "labels": each} for each in ids]
    expected = torchs_count(model, batches)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)

    def ours():
        with tempfile.TemporaryDirectory() as directory:
            with stepscope.start(directory, quiet=True) as run:
                run.watch(model, optimizer)
                for batch in batches:
                    model(**batch).loss.backward()
                    optimizer.step()
            total = stepscope.load(directory).summary()["flops"]["total"]
        return total and total / expected

    return ours
