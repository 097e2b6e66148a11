"""Teaches a tiny Llama to keep its answers short, with TRL's GRPO, on a CPU and offline.

pip install trl
python examples/grpo.py runs/grpo
stepscope show runs/grpo
"""

from __future__ import annotations

import sys
from typing import Any

import datasets
import tokenizers
import transformers
import trl

from stepscope.hf import StepscopeCallback

WORDS = ["<pad>", "<end>", *(str(number) for number in range(62))]


def brevity(completions: list[str], **_: Any) -> list[float]:
    return [-float(len(completion.split())) for completion in completions]


def main(directory: str) -> None:
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="<pad>",
        eos_token="<end>",
        model_input_names=["input_ids", "attention_mask"],
    )
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=len(WORDS), num_attention_heads=4, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(f"{directory}/start")
    arguments = trl.GRPOConfig(
        directory,
        max_steps=20,
        per_device_train_batch_size=8,
        num_generations=4,
        max_completion_length=64,
        learning_rate=1e-3,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        report_to="none",
    )
    trl.GRPOTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(f"{directory}/start"),
        reward_funcs=brevity,
        args=arguments,
        train_dataset=datasets.Dataset.from_list([{"prompt": f"{i} {i + 1}"} for i in range(60)]),
        processing_class=tokenizer,
        callbacks=[StepscopeCallback()],
    ).train()


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "runs/grpo")
