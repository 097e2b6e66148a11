"""Names the device and the precision that a model computes in, which decide its peak rate."""

from __future__ import annotations

import torch

from stepscope._torch import models, stored
from stepscope._torch.flops import compat

_HALVES = (torch.float16, torch.bfloat16)


def device_of(model: torch.nn.Module) -> torch.device:
    devices = (parameter.device for parameter in stored.parameters(model))
    return next((d for d in devices if d.type not in ("cpu", "meta")), torch.device("cpu"))


def device_name(device: torch.device) -> str:
    name_of = getattr(getattr(torch, device.type, None), "get_device_name", None)
    return device.type if name_of is None else str(name_of(device))


def _allows_tf32(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    # Reading the older setting raises once the newer one has been used.
    precision = getattr(torch.backends.cuda.matmul, "fp32_precision", None)
    if precision is None:
        return bool(torch.backends.cuda.matmul.allow_tf32)
    return bool(precision == "tf32")


def precision_of(dtype: torch.dtype, device: torch.device) -> str:
    if dtype == torch.float32 and _allows_tf32(device):
        return "tfloat32"
    return str(dtype).removeprefix("torch.")


def expected_precision(model: torch.nn.Module, device: torch.device, *, is_called: bool) -> str:
    """For a pass that is not followed. Empty if autocast may be on where that cannot be seen."""
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return precision_of(torch.get_autocast_dtype(device.type), device)
    modules = stored.modules(model)
    if cast := next(filter(None, map(compat.wrapper_precision, modules)), ""):
        return cast
    # bitsandbytes unpacks its weights to this.
    unpacked = (vars(module).get("compute_dtype") for module in modules)
    dtype = next((dtype for dtype in unpacked if isinstance(dtype, torch.dtype)), None)
    weights = (weight for weight in stored.parameters(model) if weight.is_floating_point())
    if (
        dtype is None
        and (largest := max(weights, key=models.logical_size, default=None)) is not None
    ):
        dtype = largest.dtype
    if dtype is None or not (is_called or dtype in _HALVES):
        return ""
    return precision_of(dtype, device)
