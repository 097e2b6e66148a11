import os
import signal

# A shell starts a background job with SIGINT ignored, and every child would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Set before stepscope is imported: a fault that would only warn a user fails a test.
os.environ["_STEPSCOPE_STRICT"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["DO_NOT_TRACK"] = "1"
os.environ["HF_DATASETS_OFFLINE"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
for name in [name for name in os.environ if name.startswith("STEPSCOPE_")]:
    del os.environ[name]

import pytest  # noqa: E402

from stepscope import _core, _guard  # noqa: E402


class Clock:
    def __init__(self):
        self.ns = 0
        _core.inject_time(0)

    def sleep(self, seconds):
        self.ns += round(seconds * 1e9)
        _core.inject_time(self.ns)


@pytest.fixture
def clock():
    """Stops stepscope's clock. It then moves only by `clock.sleep`."""
    yield Clock()
    _core.inject_time(-1)


@pytest.fixture
def lenient(monkeypatch):
    """The guard as users have it: a fault warns and training goes on."""
    monkeypatch.setattr(_guard, "strict", False)


@pytest.fixture(params=["pass", "layers"])
def either_way(request, monkeypatch):
    """FLOPs come from following a pass, and then from the model's layers."""
    if request.param == "layers":
        monkeypatch.setattr(
            "stepscope._torch.flops.estimator._why_not_traced", lambda _: "it is compiled"
        )
