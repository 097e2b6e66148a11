"""Small real models, their batches, and ways to train them."""

import peft
import torch
import transformers

import stepscope

VOCABULARY = 96
_ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def model(architecture="llama", **overrides):
    torch.manual_seed(0)
    t = transformers
    kind, config, settings = {
        "llama": (t.AutoModelForCausalLM, t.LlamaConfig, _ENCODER),
        "gpt2": (t.AutoModelForCausalLM, t.GPT2Config, {"n_embd": 32, "n_layer": 2, "n_head": 2}),
        "bert": (t.AutoModelForMaskedLM, t.BertConfig, _ENCODER),
        "t5": (
            t.AutoModelForSeq2SeqLM,
            t.T5Config,
            {"d_model": 32, "d_ff": 64, "d_kv": 16, "num_layers": 2, "num_heads": 2}
            | {"decoder_start_token_id": 0},
        ),
        "vit": (
            t.AutoModelForImageClassification,
            t.ViTConfig,
            _ENCODER | {"image_size": 32, "patch_size": 8},
        ),
    }[architecture]
    return kind.from_config(config(**{"vocab_size": VOCABULARY, **settings, **overrides})).train()


def with_lora(base):
    layers = (torch.nn.Linear, transformers.pytorch_utils.Conv1D)
    names = [n for n, m in base.named_modules() if isinstance(m, layers) and ".0." in n]
    return peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=names))


def batch(architecture="llama", rows=4, length=32):
    if architecture == "vit":
        return {"pixel_values": torch.randn(rows, 3, 32, 32), "labels": torch.randint(2, (rows,))}
    ids = torch.randint(3, VOCABULARY, (rows, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids.clone()}


def examples(count, length=16):
    generator = torch.Generator().manual_seed(1)
    rows = torch.randint(3, VOCABULARY, (count, length), generator=generator)
    return [
        {"input_ids": row, "attention_mask": torch.ones_like(row), "labels": row} for row in rows
    ]


def train_step(network, optimizer, inputs):
    loss = network(**inputs).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def summary_of(directory, network, batches, optimizer=None):
    """Trains a step on each batch in a plain loop."""
    optimizer = optimizer or torch.optim.SGD(network.parameters(), lr=0.01)
    with stepscope.start(directory, quiet=True) as run:
        run.watch(network, optimizer)
        for inputs in batches:
            train_step(network, optimizer, inputs)
    return stepscope.load(directory).summary()


def trainer(directory, callbacks, network=None, data=None, kind=transformers.Trainer, **arguments):
    extra = {k: arguments.pop(k) for k in ("eval_dataset", "data_collator") if k in arguments}
    defaults = {
        "per_device_train_batch_size": 2,
        "save_strategy": "no",
        "logging_steps": 1,
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
    }
    return kind(
        model=model() if network is None else network,
        args=transformers.TrainingArguments(str(directory), **defaults | arguments),
        train_dataset=examples(32) if data is None else data,
        callbacks=callbacks,
        **extra,
    )
