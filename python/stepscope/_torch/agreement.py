"""Lets a job's ranks agree on a run's id, through torch's key-value store and no collective."""

from __future__ import annotations

import collections
import datetime
import os
from typing import Any

import torch.distributed

from stepscope import _core
from stepscope._guard import guarded
from stepscope._torch import compat

_PATIENCE = datetime.timedelta(seconds=10)


class _Agreement:
    def __init__(self) -> None:
        self._runs_started: collections.Counter[str] = collections.Counter()

    @staticmethod
    def _store() -> Any:
        # torchrun's own store is there before init_process_group, and outlives a restart.
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            from torch.distributed import TCPStore  # type: ignore[attr-defined]

            address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            return TCPStore(address, port, is_master=False, timeout=_PATIENCE)
        return compat.default_store() if torch.distributed.is_initialized() else None

    @guarded("agreeing on a run")
    def run_id(self, directory: str) -> str | None:
        """The id of each rank's nth run in `directory`. The first to ask names it: none waits."""
        if not torch.distributed.is_available() or (store := self._store()) is None:
            return None
        self._runs_started[directory] += 1
        key = f"stepscope/{self._runs_started[directory]}/{directory!a}"
        return str(store.compare_set(key, "", _core.new_run_id()).decode())


agreed_run_id = _Agreement().run_id
