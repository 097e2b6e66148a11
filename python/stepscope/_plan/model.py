"""Builds a transformers model, as it would be trained, without its weights."""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple

import torch
import transformers

from stepscope._plan import compat


class Setup(NamedTuple):
    model: str
    seq_len: int
    dtype: str = "float32"
    optimizer: str = "adamw"
    lora_rank: int | None = None
    lora_targets: str | None = None
    gradient_checkpointing: bool = False
    fsdp_shards: int = 1


def first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def _build(name: str, dtype: torch.dtype) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # The Hub's client and each config class raise their own.
        raise ValueError(
            f"cannot read the configuration of {name!r}: {first_line(error)}; give a model's name "
            "on the Hub, or a directory that holds its config.json"
        ) from error
    saved_as = "".join(config.architectures or ())
    if config.is_encoder_decoder:
        kind = transformers.AutoModelForSeq2SeqLM
    elif saved_as.endswith("ForSequenceClassification"):
        kind = transformers.AutoModelForSequenceClassification
    elif type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        config, "is_decoder", False
    ):
        kind = transformers.AutoModelForMaskedLM
    else:
        kind = transformers.AutoModelForCausalLM
    try:
        return kind.from_config(config, trust_remote_code=False, **compat.dtype_option(dtype))
    except Exception as error:
        raise ValueError(
            f"cannot build {name!r} as a language model: {first_line(error)}; plan takes causal, "
            "masked, sequence-to-sequence and text classification models"
        ) from error


def _with_lora(model: Any, rank: int, targets: str | None) -> Any:
    import peft

    names = targets if targets in (None, "all-linear") else str(targets).split(",")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules=names))
    except ValueError as error:
        raise ValueError(
            f"cannot add LoRA: {first_line(error)}; name the model's layers with --lora-targets, "
            "or give all-linear"
        ) from error


class WeightlessModel:
    """Its tensors are fake ones on the CPU, which work only inside `mode`."""

    def __init__(self, setup: Setup) -> None:
        transformers.logging.set_verbosity_error()
        self.setup = setup
        with torch.device("meta"):
            self._base = self.module = _build(setup.model, getattr(torch, setup.dtype))
            if setup.gradient_checkpointing:
                compat.enable_checkpointing(self._base)
            if setup.lora_rank:
                self.module = _with_lora(self._base, setup.lora_rank, setup.lora_targets)
        self.module.train()
        self.mode = compat.FakeTensorMode(allow_non_fake_inputs=True)
        with self.mode:
            self._make_fake()

    def _make_fake(self) -> None:
        fakes: dict[torch.Tensor, torch.Tensor] = {}  # Tied weights stay tied.
        for module in self.module.modules():
            own = (
                *module.named_parameters(recurse=False, remove_duplicate=False),
                *module.named_buffers(recurse=False, remove_duplicate=False),
            )
            for name, tensor in own:
                if tensor not in fakes:
                    fake = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
                    if isinstance(tensor, torch.nn.Parameter):
                        fake = torch.nn.Parameter(fake, tensor.requires_grad)
                    fakes[tensor] = fake
                setattr(module, name, fakes[tensor])

    def describe(self) -> str:
        setup = self.setup
        parts = [type(self._base).__name__, setup.dtype, setup.optimizer]
        parts += [f"LoRA rank {setup.lora_rank}"] if setup.lora_rank else []
        parts += ["gradient checkpointing"] if setup.gradient_checkpointing else []
        parts += [f"{setup.fsdp_shards} FSDP shards"] if setup.fsdp_shards > 1 else []
        return ", ".join(parts)

    def new_optimizer(self) -> Any:
        trained = [p for p in self.module.parameters() if p.requires_grad]
        if self.setup.optimizer == "adafactor":  # As the Trainer sets it up.
            return transformers.Adafactor(
                trained, lr=1e-3, scale_parameter=False, relative_step=False
            )
        kind = torch.optim.AdamW if self.setup.optimizer == "adamw" else torch.optim.SGD
        return kind(trained, lr=1e-3)

    def new_batch(self, size: int) -> dict[str, torch.Tensor]:
        ids = torch.zeros(size, self.setup.seq_len, dtype=torch.long)
        if type(self._base).__name__.endswith("ForSequenceClassification"):
            is_score = self._base.config.num_labels == 1
            labels = torch.zeros(size, dtype=torch.float32 if is_score else torch.long)
            return {"input_ids": ids, "labels": labels}
        return {"input_ids": ids, "labels": ids.clone()}

    def sharded_units(self) -> tuple[list[Any], list[Any]]:
        """The parameters of the largest layer that FSDP wraps, and those outside all layers."""
        layers = [list(layer.parameters()) for layer in compat.transformer_layers(self._base)]
        inside = {id(p) for layer in layers for p in layer}
        largest = max(layers, key=lambda layer: sum(p.numel() for p in layer), default=[])
        return largest, [p for p in self.module.parameters() if id(p) not in inside]
