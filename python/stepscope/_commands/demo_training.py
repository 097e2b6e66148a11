"""The demo's models, text and Trainer."""

from __future__ import annotations

import random
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

from stepscope.hf import StepscopeCallback

_LONGEST_EXAMPLE = 128
_EVALUATION_EXAMPLES = 16


def _paragraphs() -> list[str]:
    """The language reference that every Python ships for `help()`."""
    found = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    paragraphs = sorted({text for text in found if len(text) >= 40 and text[0].isupper()})
    random.Random(0).shuffle(paragraphs)
    return paragraphs


def _small_llama() -> tuple[Any, Callable[[str], list[int]]]:
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=_LONGEST_EXAMPLE,
    )
    return transformers.LlamaForCausalLM(config), lambda text: list(text.encode())


def _pretrained_with_lora(name: str) -> tuple[Any, Callable[[str], list[int]]]:
    import peft

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name).float()
    except (OSError, ValueError) as error:
        cause = str(error).splitlines()[0].rstrip(".")
        raise ValueError(
            f"cannot load {name!r}: {cause}; give a causal model's Hub name or directory"
        ) from error
    transposed = any(type(module).__name__ == "Conv1D" for module in model.modules())
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, fan_in_fan_out=transposed)
    return peft.get_peft_model(model, lora), tokenizer.encode


def _collate(examples: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    rows = [torch.tensor(example["input_ids"]) for example in examples]
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    return {
        "input_ids": labels.clamp(min=0),
        "attention_mask": (labels >= 0).long(),
        "labels": labels,
    }


def fine_tune(name: str | None, steps: int | None, output: str) -> Path | None:
    """Returns the run's directory. Checkpoints are saved, to be timed, and then deleted."""
    transformers.set_seed(0)
    transformers.logging.set_verbosity_error()
    model, encode = _pretrained_with_lora(name) if name else _small_llama()
    examples = [{"input_ids": encode(text)[:_LONGEST_EXAMPLE]} for text in _paragraphs()]
    steps = steps or (12 if name else 60)
    callback = StepscopeCallback(output, quiet=True)
    checkpoints = tempfile.mkdtemp(prefix="stepscope-demo-")
    arguments = transformers.TrainingArguments(
        output_dir=checkpoints,
        max_steps=steps,
        per_device_train_batch_size=4 if name else 8,
        learning_rate=2e-3,
        logging_steps=max(steps // 6, 1),
        eval_strategy="steps",
        eval_steps=max(steps // 2, 1),
        save_steps=max(steps // 2, 1),
        dataloader_pin_memory=False,
        use_cpu=True,
        report_to=[],
        disable_tqdm=False,
    )
    try:
        transformers.Trainer(
            model=model,
            args=arguments,
            train_dataset=examples[_EVALUATION_EXAMPLES:],
            eval_dataset=examples[:_EVALUATION_EXAMPLES],
            data_collator=_collate,
            callbacks=[callback],
        ).train()
    finally:
        shutil.rmtree(checkpoints)
    return callback.run.directory
