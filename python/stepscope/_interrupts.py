"""Tells the user's exceptions from ours. A signal handler runs on top of whatever code is running,
and another thread can inject an exception, so either may pass through any line of stepscope."""

from __future__ import annotations

import contextlib
import dis
import itertools
import signal
import traceback
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import FrameType

_RAISE = dis.opmap["RAISE_VARARGS"]


def _code_of(handler: Any) -> Any:
    function = getattr(handler, "func", handler)  # functools.partial
    method = vars(type(function)).get("__call__")
    return getattr(function, "__code__", None) or getattr(method, "__code__", None)


def _was_given(frame: FrameType, interrupted: FrameType) -> bool:
    """A handler is called with the frame that it interrupted, by name or in its `*args`."""
    for value in frame.f_locals.values():
        if any(item is interrupted for item in (value if type(value) is tuple else (value,))):
            return True
    return False


def _is_injected(error: BaseException) -> bool:
    """Such an exception has no arguments, and no `raise` statement made it."""
    entry = error.__traceback__
    if entry is None or error.args or isinstance(error, (MemoryError, StopIteration)):
        return False
    while entry.tb_next is not None:
        entry = entry.tb_next
    return entry.tb_frame.f_code.co_code[entry.tb_lasti] != _RAISE


def raise_if_users(error: BaseException) -> None:
    """Every `except` of ours that does not raise again calls this first."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    handlers = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    # A handler may have put another in its place before it raised.
    if _is_injected(error) or any(
        frame.f_code in handlers or _was_given(frame, caller)
        for caller, frame in itertools.pairwise(frames)
    ):
        raise error


@contextlib.contextmanager
def ignoring(*kinds: type[Exception]) -> Iterator[None]:
    """`contextlib.suppress`, but for what is the user's: a handler's TimeoutError is an OSError."""
    try:
        yield
    except kinds as error:
        raise_if_users(error)
