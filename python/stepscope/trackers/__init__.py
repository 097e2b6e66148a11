"""The interface of a tracker, for packages that add one. docs/trackers.md has an example."""

from stepscope._core import Row
from stepscope.trackers._interface import RefusedError, Source, Tracker

__all__ = ["RefusedError", "Row", "Source", "Tracker"]
