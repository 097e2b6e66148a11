"""Reads how a recorded run trained from the Trainer's, transformers' and PEFT's settings."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from stepscope._plan.setup import Setup

if TYPE_CHECKING:
    from stepscope._core import Baseline

# By the Trainer's `optim`.
OPTIMIZERS = {
    "adamw_torch_fused": "adamw",
    "adamw_torch": "adamw_foreach",
    "adamw_bnb_8bit": "adamw_8bit",
    "adamw_8bit": "adamw_8bit",
    "adafactor": "adafactor",
    "sgd": "sgd",
}
_LORA_OPTIONS = (
    "bias exclude_modules layers_pattern layers_to_transform lora_dropout modules_to_save "
    "rank_pattern target_modules target_parameters use_dora"
).split()


def refusal(run: Baseline, cause: str) -> ValueError:
    return ValueError(f"cannot plan from run {run.run_id}: {cause}; give --model instead")


def _adapter_of(run: Baseline, config: dict[str, Any]) -> dict[str, Any]:
    adapter, *others = config.get("peft_config", {}).values() or [{}]
    if others or adapter.get("peft_type", "LORA") != "LORA":
        raise refusal(run, "of adapters, only one LoRA is modelled")
    return dict(adapter)


def setup_of(run: Baseline) -> Setup:
    config = json.loads(run.config_json)
    arguments, model = config["training_args"], config["model_config"]
    adapter = _adapter_of(run, config)
    quantization = model.pop("quantization_config", None)
    if quantization and not quantization.get("load_in_4bit"):
        raise refusal(run, "of quantization, only bitsandbytes' 4 bits are modelled")
    if arguments["optim"] not in OPTIMIZERS:
        raise refusal(run, f"its optimizer, {arguments['optim']}, is not modelled")
    halves = {"bf16": "bfloat16", "fp16": "float16"}
    return Setup(
        model=model.get("_name_or_path") or model["model_type"],
        seq_len=run.seq_len,
        dtype=model.get("dtype") or model.get("torch_dtype") or "float32",
        optimizer=OPTIMIZERS[arguments["optim"]],
        lora_rank=adapter.get("r"),
        gradient_checkpointing=run.recomputes,
        fsdp_shards=run.world_size if run.is_sharded else 1,
        ddp=run.world_size > 1 and not run.is_sharded,
        device=run.device or None,
        autocast=next((dtype for flag, dtype in halves.items() if arguments.get(flag)), None),
        quantize="nf4" if quantization else None,
        attention="eager" if run.has_eager_attention else None,
        accumulation=run.accumulation,
        fused_loss=bool(arguments.get("use_liger_kernel")),
        tiles_loss=run.tiles_loss or arguments.get("loss_type") == "chunked_nll",
        model_config=model,
        lora_options={name: adapter[name] for name in _LORA_OPTIONS if adapter.get(name)},
    )
