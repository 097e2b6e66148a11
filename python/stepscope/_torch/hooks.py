"""Puts wrappers around torch's forward, backward, optimizer and loader calls, and takes them off.

Module hooks would not do: native ones break pickling, global ones break torch.compile, and PEFT
bypasses those of the model inside it. Wrapping the class's `__call__` leaves the model untouched.

Each wrapper passes straight through while torch.compile traces it, so it adds nothing to a graph.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_compiling
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from stepscope._guard import GUARD_CODE
from stepscope._patches import Patches
from stepscope._torch import compat

if TYPE_CHECKING:
    from collections.abc import Callable

    from stepscope._core import StepHooks


def _around(begin: Callable[..., Any], end: Callable[[BaseException | None], None]) -> Any:
    """Makes wrappers that call `begin(args, kwargs)`, and if that says so, `end(exception)`."""

    def make_wrapper(original: Any) -> Any:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or not begin(args, kwargs):
                return original(*args, **kwargs)
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                end(error)
                raise
            end(None)
            return result

        compat.never_compile(wrapper.__code__, callees_too=False)
        return wrapper

    return make_wrapper


def _step_hook(notify: Callable[[Any], None]) -> Any:
    def hook(optimizer: Any, args: Any, kwargs: Any) -> None:
        if not is_compiling():
            notify(optimizer)

    compat.never_compile(hook.__code__, callees_too=False)
    return hook


class Hooks:
    def __init__(self, native: StepHooks) -> None:
        compat.never_compile(GUARD_CODE, callees_too=True)
        self._patches = Patches()
        self._around_forward = _around(native.forward_begin, native.forward_end)
        wrap = self._patches.wrap
        wrap(torch.autograd, "backward", _around(native.backward_begin, native.backward_end))
        wrap(torch.amp.GradScaler, "step", _around(native.scaler_begin, native.scaler_end))
        wrap(torch.utils.data.DataLoader, "__iter__", _around(native.iter_begin, native.fetch_end))
        wrap(compat.LoaderIterator, "__next__", _around(native.fetch_begin, native.fetch_end))
        self._handles = [
            register_optimizer_step_pre_hook(_step_hook(native.optimizer_begin)),
            register_optimizer_step_post_hook(_step_hook(native.optimizer_end)),
        ]
        # The user may watch a model and call a compiled wrapper of it.
        self.wrap_calls_of(compat.compiled_module_type())

    def wrap_calls_of(self, module_type: type) -> None:
        self._patches.wrap(module_type, "__call__", self._around_forward)

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._patches.remove()
