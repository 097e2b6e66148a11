"""The training process's side: starts a sender for each tracker, and waits for them at the end."""

from __future__ import annotations

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from typing import TYPE_CHECKING, Any

from stepscope import _core
from stepscope._guard import report
from stepscope._interrupts import ignoring
from stepscope.trackers import _child
from stepscope.trackers._cursor import sync_command
from stepscope.trackers._follower import Follower
from stepscope.trackers._registry import Spec, require_package, with_environment

if TYPE_CHECKING:
    from pathlib import Path

    from stepscope._options import Options


class _Process:
    """A follower that takes no GIL from training, can be ended, and outlives a killed job."""

    def __init__(self, directory: Path, rank: int, spec: Spec, timeout_s: float) -> None:
        self.spec = spec
        job = [os.fspath(directory), rank, spec, timeout_s, os.getpid()]
        # The settings may hold secrets, and anyone can read a command line.
        environment = os.environ | {
            _child.JOB_VARIABLE: json.dumps(job),
            "PYTHONPATH": os.pathsep.join(str(entry) or os.curdir for entry in sys.path),
            "PYTHONSAFEPATH": "1",
            "STEPSCOPE_DISABLED": "1",
        }
        # That would be this process's W&B service, which ends with it.
        environment.pop("WANDB_SERVICE", None)
        self._line, theirs = socket.socketpair()
        with theirs:
            # A session of its own keeps it from Ctrl-C, and from a launcher that ends the group.
            self._process = subprocess.Popen(
                [sys.executable, "-c", f"from {_child.__name__} import main; main()"],
                stdin=theirs.fileno(),
                env=environment,
                start_new_session=True,
            )

    def hurry(self) -> None:
        # Unlike closing, this is seen even while forked workers hold copies of the socket.
        with self._line, ignoring(OSError):
            self._line.shutdown(socket.SHUT_WR)

    def wait(self, seconds: float) -> bool:
        try:
            return self._process.wait(seconds) == 0
        except subprocess.TimeoutExpired:
            with ignoring(OSError, subprocess.TimeoutExpired):
                os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait(1)
            return False


class _Thread:
    """A follower for a W&B run that this process has open, which no other process can write to."""

    def __init__(
        self, directory: Path, rank: int, spec: Spec, timeout_s: float, wandb_run: Any
    ) -> None:
        from stepscope.trackers._wandb import JoinedWandb, settings_of

        self.spec = spec | settings_of(wandb_run)
        self._follower = Follower(directory, rank, self.spec)
        self._delivered = False

        def make_tracker(source: Any, upload: bool = False, **_: Any) -> JoinedWandb:
            return JoinedWandb(source, wandb_run, upload, self._follower.hurried)

        def send() -> None:
            self._delivered = _child.follow(self._follower, timeout_s, make_tracker)

        self._thread = threading.Thread(target=send, name="stepscope-wandb", daemon=True)
        self._thread.start()

    def hurry(self) -> None:
        self._follower.hurry()

    def wait(self, seconds: float) -> bool:
        self._thread.join(seconds)
        self._follower.stop()
        return self._delivered


def _sends(strategy: str, rank: int, local_rank: int) -> bool:
    return {"main": rank == 0, "node": local_rank == 0, "all": True}[strategy]


class Senders:
    def __init__(
        self, recorder: _core.Recorder, options: Options, timeout_s: float, local_rank: int
    ) -> None:
        self.recorder = recorder
        self._directory, self._rank = recorder.directory, recorder.rank
        self._senders: list[_Process | _Thread] = []
        for spec in (
            options.trackers if _sends(options.log_strategy, self._rank, local_rank) else ()
        ):
            what = f"trackers.{spec['name']}"
            try:
                require_package(spec["name"])
                self._start(with_environment(spec), timeout_s)
            except ModuleNotFoundError as error:
                recorder.fault(what, str(error))
            except Exception as error:
                report(self, what, error)

    def _start(self, spec: Spec, timeout_s: float) -> None:
        may_join = spec["name"] == "wandb" and spec.get("join", True)
        open_run = getattr(sys.modules.get("wandb"), "run", None) if may_join else None
        if spec["name"] == "wandb" and getattr(
            open_run, "disabled", spec.get("mode") == "disabled"
        ):
            return
        job = (self._directory, self._rank, spec, timeout_s)
        self._senders.append(_Process(*job) if open_run is None else _Thread(*job, open_run))

    def abandon(self) -> None:
        """The run is about to be deleted. Having trained nothing, it has sent nothing."""
        while self._senders:
            sender = self._senders.pop()
            sender.wait(0)
            sender.hurry()

    def finish(self, deadline: float) -> None:
        """Waits until `deadline` on the monotonic clock, and says how to send what is left."""
        for sender in self._senders:
            sender.hurry()
        for sender in self._senders:
            if not sender.wait(max(deadline - time.monotonic(), 0)):
                command = sync_command(self._directory, self._rank, sender.spec)
                _child.tell_unfinished(sender.spec["name"], command)
