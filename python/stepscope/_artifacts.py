"""Takes what users pass for an artifact. The core lists and digests the files."""

from __future__ import annotations

import os
import re
from pathlib import Path

_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")


def location_of(path: str | os.PathLike[str]) -> str:
    """A URI as it is, and a path made absolute."""
    text = os.fsdecode(path).removeprefix("file://")
    if not text:
        raise ValueError("an artifact's path is empty")
    return text if _URI.match(text) else os.path.normpath(Path(text).expanduser().absolute())
