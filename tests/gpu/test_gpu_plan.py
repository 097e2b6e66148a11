"""`plan --device` against real Trainer jobs, in settings that its constants were not fitted to."""

import gc
import itertools
import statistics
import time

import pytest
import torch
import transformers

import tiny
from h200 import H200, MEASURED, errors_of, plan_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no CUDA device")

JOBS = {
    "autocast": {"weights": "float32", "batch_size": 4},
    "accumulation": {"accumulation": 4, "batch_size": 2},
    "foreach": {"optimizer": "adamw_torch", "batch_size": 1},
    "gpt2": {"model": "gpt2", "weights": "float32"},
    "experts": {"model": "moe-1b", "batch_size": 4},
    "lora": {"model": "qwen-0.5b", "weights": "float32", "lora_rank": 16, "checkpointing": True},
    "float32": {"model": "smol-135m", "weights": "float32", "autocast": None, "batch_size": 4},
    "adafactor": {"model": "qwen-0.5b", "optimizer": "adafactor", "attention": "eager"},
}


class Meter(transformers.TrainerCallback):
    """Times steps 2 to 5, and profiles step 6."""

    def __init__(self):
        self.ends = []
        self.profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])

    def on_step_end(self, args, state, control, **_):
        torch.cuda.synchronize()
        if state.global_step <= 5:
            self.ends.append(time.perf_counter())
        if state.global_step >= 5:
            (self.profiler.start if state.global_step == 5 else self.profiler.stop)()

    def figures(self):
        events = self.profiler.events()
        on_device = [e for e in events if e.device_type == torch.autograd.DeviceType.CUDA]
        kernels = [kernel for kernel in on_device if not kernel.is_user_annotation]
        return {
            "peak_bytes": torch.cuda.max_memory_allocated(),
            "reserved_bytes": torch.cuda.max_memory_reserved(),
            "step_s": statistics.median(b - a for a, b in itertools.pairwise(self.ends)),
            "busy_s": sum(kernel.device_time for kernel in kernels) / 1e6,
            "launches": len(kernels),
        }


def measure(directory, job):
    gc.collect()
    torch.cuda.empty_cache()
    config = transformers.AutoConfig.from_pretrained(H200 / "models" / job["model"])
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=getattr(torch, job["weights"]), attn_implementation=job["attention"]
        )
    if job["lora_rank"]:
        adapters = tiny.peft.LoraConfig(r=job["lora_rank"], target_modules="all-linear")
        model = tiny.peft.get_peft_model(model, adapters)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    meter = Meter()
    tiny.trainer(
        directory,
        [meter],
        model,
        tiny.examples(64, job["seq_len"]),
        use_cpu=False,
        max_steps=6,
        logging_steps=100,
        per_device_train_batch_size=job["batch_size"],
        gradient_accumulation_steps=job["accumulation"],
        gradient_checkpointing=job["checkpointing"],
        bf16=job["autocast"] is not None,
        optim=job["optimizer"],
    ).train()
    return meter.figures()


@pytest.mark.parametrize("case", JOBS)
def test_the_plan_holds(tmp_path, case):
    job = MEASURED["healthy-1b"] | JOBS[case]
    job |= {"case": case, "device": torch.cuda.get_device_name()} | measure(tmp_path, job)
    print(job)
    errors = errors_of(plan_of(job), job)
    assert abs(errors["peak_bytes"]) < 0.03
    assert abs(errors["reserved_bytes"]) < 0.10
    assert abs(errors["device_s"]) < 0.25
