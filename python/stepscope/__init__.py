"""Time, tokens and memory for every step of a fine-tune.

`start` records a run and `load` reads one. For a Hugging Face Trainer, see `stepscope.hf`.
"""

from stepscope import _core
from stepscope._adapter import Adapter
from stepscope._recorded import RecordedRun, load
from stepscope._recording import start
from stepscope._run import Run

__version__: str = _core.version
__all__ = ["Adapter", "RecordedRun", "Run", "__version__", "load", "start"]
