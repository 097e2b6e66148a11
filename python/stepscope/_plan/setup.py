"""What is to be trained, and how."""

from __future__ import annotations

from typing import Any, NamedTuple


class Setup(NamedTuple):
    """A field that is an option of `stepscope plan` has the option's name."""

    model: str = ""
    seq_len: int = 0
    dtype: str = "float32"
    optimizer: str = "adamw"
    lora_rank: int | None = None
    lora_targets: str | None = None
    gradient_checkpointing: bool = False
    fsdp_shards: int = 1
    ddp: bool = False
    device: str | None = None
    autocast: str | None = None
    quantize: str | None = None
    attention: str | None = None
    accumulation: int = 1
    fused_loss: bool = False
    # Of a recorded run.
    tiles_loss: bool = False
    model_config: dict[str, Any] | None = None
    lora_options: dict[str, Any] | None = None

    @property
    def is_trainer(self) -> bool:
        """Whether the loop is the Trainer's. Else it is the plainest one."""
        return self.device is not None or self.model_config is not None

    @property
    def compute_dtype(self) -> str:
        return self.autocast or self.dtype

    def words(self) -> list[str]:
        said = (
            (True, self.dtype),
            (self.quantize, str(self.quantize).upper()),
            (self.autocast, f"{self.autocast} autocast"),
            (True, self.optimizer),
            (self.lora_rank, f"LoRA rank {self.lora_rank}"),
            (self.attention, f"{self.attention} attention"),
            (self.gradient_checkpointing, "gradient checkpointing"),
            (self.fused_loss, "fused loss"),
            (self.tiles_loss, "TRL's tiled loss"),
            (self.accumulation > 1, f"{self.accumulation} micro-batches"),
            (self.fsdp_shards > 1, f"{self.fsdp_shards} FSDP shards"),
            (self.ddp, "DDP"),
        )
        return [words for is_set, words in said if is_set]

    def check(self, capability: int | None) -> None:
        """Refuses what could not be trained. `capability` is the GPU's, as 90 for 9.0."""
        is_old = capability is not None and capability < 80
        is_flash = self.attention == "flash"
        faults = (
            (self.lora_targets and not self.lora_rank, "--lora-targets needs --lora-rank"),
            (self.quantize and not self.lora_rank, "NF4 weights cannot train; add --lora-rank"),
            (self.ddp and self.fsdp_shards > 1, "give --ddp or --fsdp-shards, not both"),
            (
                is_old and "bfloat16" in (self.dtype, self.autocast),
                f"the {self.device} has no bfloat16 kernels; use --autocast float16",
            ),
            (is_old and is_flash, f"flash attention does not run on the {self.device}"),
            (
                is_flash and self.compute_dtype == "float32",
                "flash attention takes only 16 bits; add --autocast or --dtype bfloat16",
            ),
        )
        for is_found, fault in faults:
            if is_found:
                raise ValueError(fault)
