"""Puts wrappers around torch's forward, backward, optimizer and loader calls, and takes them off.

Module hooks would not do: native ones break pickling, global ones break torch.compile, and PEFT
bypasses those of the model inside it. Wrapping the class's `__call__` leaves the model untouched.

A process has one set of wrappers, for as long as anything listens. Each passes straight through
while torch.compile traces it, so it adds nothing to a graph. src/bindings/training has their work.
"""

from __future__ import annotations

import sys
import threading
import traceback
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_compiling
from torch.nn import Module
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from stepscope._core import Listeners
from stepscope._guard import GUARD_CODE
from stepscope._patches import NATIVE_CODE, Patches, around, as_function, called_from_c
from stepscope._torch import compat

if TYPE_CHECKING:
    from collections.abc import Callable

    from stepscope._core import Observer, TorchHooks

_MODE_HANDLERS = {"__torch_function__", "handle_torch_function", "__torch_dispatch__"}

listeners = Listeners(compat.compiling_flag())
_patches = Patches()
_triggers: list[Callable[[], None]] = []


def seen_as(call: Observer) -> Callable[[Any], Any]:
    """For `Patches.wrap`. `call` comes from one of the listeners' methods."""
    return around(call, unless=is_compiling)


def _call_as_module(*args: Any, **kwargs: Any) -> Any:
    return Module.__call__(*args, **kwargs)


# The `__call__` of every watched class that has none of its own. cloudpickle copies a script's
# class with all that is in it. This one goes by the name under which any process has torch's own.
# That is looked up at each call, since torch.fx replaces it while it traces.
_shared_call = as_function(
    listeners.forward().around(Module, "__call__"), _call_as_module, is_compiling
)
_shared_call.__module__ = Module.__module__
_shared_call.__name__ = compat.MODULE_CALL_ALIAS
_shared_call.__qualname__ = f"Module.{compat.MODULE_CALL_ALIAS}"

_STEP_HOOKS = (
    (register_optimizer_step_pre_hook, called_from_c(seen_as(listeners.before_optimizer())(None))),
    (register_optimizer_step_post_hook, called_from_c(seen_as(listeners.after_optimizer())(None))),
)

compat.never_compile(GUARD_CODE, callees_too=True)
for _code in (NATIVE_CODE, _call_as_module.__code__):
    compat.never_compile(_code, callees_too=False)


def _is_importable(kind: type) -> bool:
    module = sys.modules.get(kind.__module__) if kind.__module__ != "__main__" else None
    return getattr(module, "__dict__", {}).get(kind.__qualname__) is kind


def wrap_calls_of(kind: type) -> None:
    owner = next(k for k in kind.__mro__ if vars(k).get("__call__") not in (None, _shared_call))
    if owner is Module:
        _patches.put(Module, compat.MODULE_CALL_ALIAS, _shared_call)
        _patches.put(kind, "__call__", _shared_call)
    else:
        # A class that would be pickled with its methods is seen where it calls `Module`'s.
        owner = owner if _is_importable(owner) else Module
        _patches.wrap(owner, "__call__", seen_as(listeners.forward()))


def _put_on() -> None:
    wrap = _patches.wrap
    wrap(torch.autograd, "backward", seen_as(listeners.backward()))
    wrap(torch.autograd, "grad", seen_as(listeners.grad()))
    wrap(torch.amp.GradScaler, "step", seen_as(listeners.scaled_step()))
    wrap(torch.utils.data.DataLoader, "__iter__", seen_as(listeners.iter()))
    wrap(compat.LoaderIterator, "__next__", seen_as(listeners.next()))
    # The user may watch a model and call a wrapper of it.
    wrap_calls_of(compat.compiled_module_type())
    wrap_calls_of(torch.nn.DataParallel)
    for (register, hook), table in zip(_STEP_HOOKS, compat.step_hook_tables(), strict=True):
        if hook not in table.values():
            register(hook)


def take_off_if_unused() -> None:
    if listeners.is_empty():
        for (_, hook), table in zip(_STEP_HOOKS, compat.step_hook_tables(), strict=True):
            for key in [key for key, known in table.items() if known is hook]:
                del table[key]
        _patches.remove()


def add_listener(hooks: TorchHooks) -> None:
    listeners.add(hooks)
    _put_on()


def _fire_triggers() -> None:
    for trigger in list(_triggers):
        trigger()


compat.never_compile(_fire_triggers.__code__, callees_too=True)


def add_trigger(trigger: Callable[[], None]) -> None:
    """Calls `trigger` around each wrapped call. A listener that it adds sees that very call."""
    if trigger not in _triggers:
        _triggers.append(trigger)
    listeners.trigger = _fire_triggers
    _put_on()


def remove_trigger(trigger: Callable[[], None]) -> None:
    if trigger in _triggers:
        _triggers.remove(trigger)
    if not _triggers:
        listeners.trigger = None
    take_off_if_unused()


def leave_mode(remove: Callable[[], None], thread: int) -> None:
    """Calls `remove` now, and again later if the mode of torch's that it removes is out of reach.

    A mode belongs to the thread that entered it, and is off its stack while it handles a call.
    """

    def attempt() -> None:
        remove()
        if thread == threading.get_ident():
            names = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
            must_wait = not _MODE_HANDLERS.isdisjoint(names)
        else:
            must_wait = thread in sys._current_frames()
        if must_wait:
            add_trigger(attempt)
        elif attempt in _triggers:
            remove_trigger(attempt)

    attempt()
