"""Replaces attributes of other people's modules, classes and objects, and puts them back."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Callable

_INHERITED = object()


class _Patch:
    def __init__(self, owner: Any, name: str, wrapper: Any) -> None:
        self.owner, self.name, self.wrapper = owner, name, wrapper
        self.before = vars(owner).get(name, _INHERITED)

    def undo(self) -> bool:
        """False if something was put on top of it since."""
        if vars(self.owner).get(self.name) is not self.wrapper:
            return False
        if self.before is _INHERITED:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self.before)
        return True


class Patches:
    """A set of wrappers. Each must only pass calls on once its run is closed: it may be kept by
    someone who took it while it was in place, or lie under a later wrapper."""

    def __init__(self) -> None:
        self._patches: list[_Patch] = []

    def wrap(
        self, owner: Any, name: str, make_wrapper: Callable[[Any], Any], *, again: bool = False
    ) -> None:
        """An attribute that this set has wrapped is left as it is, unless `again`."""
        if not again and any(
            patch.owner is owner and patch.name == name for patch in self._patches
        ):
            return
        original = getattr(owner, name)
        patch = _Patch(owner, name, functools.wraps(original)(make_wrapper(original)))
        setattr(owner, name, patch.wrapper)
        self._patches.append(patch)

    def remove(self) -> None:
        # A wrapper under another run's comes off when that one has.
        _covered.extend(patch for patch in reversed(self._patches) if not patch.undo())
        self._patches.clear()
        while uncovered := [patch for patch in _covered if patch.undo()]:
            _covered[:] = [patch for patch in _covered if patch not in uncovered]


_covered: list[_Patch] = []
