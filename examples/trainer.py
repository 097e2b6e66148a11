"""A Hugging Face Trainer with stepscope.   Usage: python trainer.py OUTPUT_DIR"""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from stepscope.hf import Scanner, StepscopeCallback

output_dir = sys.argv[1]
config = LlamaConfig(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
)
trainer = Trainer(
    model=LlamaForCausalLM(config),
    args=TrainingArguments(output_dir, max_steps=10, logging_steps=5, report_to=[]),
    train_dataset=[{"input_ids": row, "labels": row} for row in torch.randint(256, (80, 32))],
    callbacks=[StepscopeCallback(), Scanner(output_fmt=f"{output_dir}/scanner_output.json")],
)
print(trainer.train().metrics["stepscope/tokens_per_second"], "tokens/s")
