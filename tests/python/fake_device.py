"""An accelerator made of CPU tensors, a queue on the injected clock, and the C++ tests' fakes."""

import ctypes
import subprocess
from types import SimpleNamespace

import torch

from programs import ROOT
from stepscope._torch import device, memory
from stepscope._torch.accelerator import Accelerator

GIB = 2**30
# Not the real names, since the real libraries may be loaded too.
ALLOCATOR, NVML = "libfake_c10_cuda.so", "libfake_nvml.so"
WAITER = "libfake_torch_cuda.so"


def build_fake(directory, source, library):
    path = directory / library
    flags = ["-std=c++20", "-shared", "-fPIC", f"-Wl,-soname,{library}", "-o", path]
    subprocess.run(["c++", *flags, ROOT / "tests" / "cpp" / "fakes" / source], check=True)
    return path


class FakeEvent:
    def __init__(self, owner):
        self.owner = owner

    def record(self, stream):
        assert not self.owner.is_capturing
        self.done_ns = self.owner.queue_end_ns()

    def query(self):
        assert not self.owner.is_capturing
        return self.done_ns <= self.owner.clock.ns

    def elapsed_time(self, end):
        assert self.query()
        assert end.query()
        return (end.done_ns - self.done_ns) / 1e6

    def synchronize(self):
        self.owner.waits += 1
        self.owner.clock.sleep(max(self.done_ns - self.owner.clock.ns, 0) / 1e9)


class FakeDevice:
    """Has the functions of `torch.cuda` that stepscope may use, and so none that resets a peak."""

    def __init__(self, clock, allocator, name):
        self.clock, self.allocator, self.device = clock, allocator, torch.device(name)
        self.uuid = "00000000-0000-0000-0000-000000000000"
        self.is_reporting = True
        self.stream = "training"
        self.is_capturing = False
        self.waits = self.busy_until_ns = 0
        self.allocated = self.reserved = self.peak = 0

    def install(self, monkeypatch):
        """Makes every model seem to lie on this device."""
        monkeypatch.setattr(device, "accelerators_of", lambda models: [self.device])
        monkeypatch.setattr(device, "Accelerator", self.accelerator)
        monkeypatch.setattr(device, "NVML_LIBRARY", NVML)
        monkeypatch.setattr(device, "WAITING_LIBRARIES", [WAITER])
        monkeypatch.setattr(memory, "CUDA_ALLOCATOR_LIBRARY", ALLOCATOR)
        return self

    def accelerator(self, _):
        accelerator = Accelerator(self.device)
        accelerator.module = self
        accelerator.holds = lambda tensor: True
        accelerator.touch_allocator = lambda: self.borrow(512)
        return accelerator

    def queue_end_ns(self):
        return max(self.busy_until_ns, self.clock.ns)

    def queue(self, seconds):
        self.busy_until_ns = self.queue_end_ns() + round(seconds * 1e9)

    def change(self, address, size):
        self.allocated += size
        self.reserved = max(self.reserved, self.allocated)
        self.peak = max(self.peak, self.allocated)
        if self.is_reporting:
            words = (address, size, self.allocated, self.reserved, self.device.index)
            self.allocator.report_usage(*map(ctypes.c_int64, words))

    def borrow(self, size):
        self.change(8, size)
        self.change(8, -size)

    def Event(self, enable_timing=False):
        return FakeEvent(self)

    def current_stream(self, on):
        return self.stream

    def is_current_stream_capturing(self):
        return self.is_capturing

    def get_device_properties(self, on):
        return SimpleNamespace(name="<b>Fake\x1b", uuid=self.uuid, total_memory=80 * GIB)

    def memory_stats(self, on):
        return {
            "allocated_bytes.all.current": self.allocated,
            "allocated_bytes.all.peak": self.peak,
            "reserved_bytes.all.current": self.reserved,
            "reserved_bytes.all.peak": self.reserved,
        }
