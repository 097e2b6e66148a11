"""Tells the optimizers that train a watched model from any others in the process."""

from __future__ import annotations

import sys
import weakref
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType

    from stepscope._core import StepHooks

# torch wraps each optimizer class's `step` in this code, which calls the step hooks.
_STEP_WRAPPER_CODE = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__


def is_nested_step() -> bool:
    """Whether a step hook runs for a `step` that another `step` called, as through `super()`."""
    steps = 0
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        steps += frame.f_code is _STEP_WRAPPER_CODE
        frame = frame.f_back
    return steps > 1


def _innermost(optimizer: Any) -> Any:
    """accelerate's and Lightning's optimizers are wrappers that fire no hook themselves."""
    while (inner := getattr(optimizer, "optimizer", optimizer)) is not optimizer:
        if not hasattr(inner, "param_groups"):
            break
        optimizer = inner
    return optimizer


class Optimizers:
    def __init__(self, hooks: StepHooks) -> None:
        self._hooks = hooks
        self._given: weakref.WeakSet[Any] = weakref.WeakSet()
        self._owns_parameters: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()

    def give(self, optimizer: Any) -> None:
        """Notes the optimizer that came with a newly watched model, if one did."""
        self._owns_parameters.clear()
        if optimizer is not None:
            self._given.add(_innermost(optimizer))
        self._hooks.given_optimizers = self._hooks.optimizers = list(map(weakref.ref, self._given))

    def all(self) -> list[Any]:
        return [optimizer for ref in self._hooks.optimizers if (optimizer := ref()) is not None]

    def accepts(
        self, optimizer: Any, models: Callable[[], list[torch.nn.Module]], *, several: bool
    ) -> bool:
        """Whether this optimizer's step is part of ours. With `several`, not only a given one's."""
        if optimizer in self._given or (optimizer := _innermost(optimizer)) in self._given:
            return True
        if optimizer not in self._owns_parameters:
            ours = {id(parameter) for model in models() for parameter in model.parameters()}
            theirs = (p for group in optimizer.param_groups for p in group["params"])
            self._owns_parameters[optimizer] = any(id(p) in ours for p in theirs)
            if self._owns_parameters[optimizer]:
                self._hooks.optimizers = list(map(weakref.ref, [*self.all(), optimizer]))
        return self._owns_parameters[optimizer] and (several or not self._given)
