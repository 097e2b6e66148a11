"""Follows how a model is spread over ranks: who shares a batch, and what FSDP gathers."""

from __future__ import annotations

import math
import sys
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_compiling

from stepscope._core import Recorder
from stepscope._guard import guarded
from stepscope._patches import Patches
from stepscope._torch import compat, engines, stored
from stepscope._torch.agreement import group_placement

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from stepscope._job import Job
    from stepscope._torch.collectives import CollectiveWatch
    from stepscope._torch.device import DeviceWatch
    from stepscope._torch.memory import MemoryWatch

Category = Recorder.Category

# How long a rank waits, before its first step, to hear which run rank 0 records.
_MEETING_PATIENCE_S = 10
# Along mesh dimensions with these in their names, ranks hold different data.
_DATA_DIMENSIONS = ("dp", "data", "replica", "shard", "cp", "context", "ep", "expert")


def _ranks_sharing_batch(parameter: Any, data_ranks: int | None) -> int:
    """`data_ranks` is how many of the ranks of its mesh are FSDP's, if it is FSDP's."""
    if (mesh := compat.mesh_of(parameter)) is None:
        return 1
    names = [name.lower() for name in mesh.mesh_dim_names or [""] * mesh.ndim]
    sharing = math.prod(
        size
        for name, size in zip(names, mesh.shape, strict=True)
        if not any(part in name for part in _DATA_DIMENSIONS)
    )
    return int(sharing if data_ranks is None else min(sharing, mesh.size() // data_ranks))


def ranks_per_batch(models: Iterable[torch.nn.Module]) -> int:
    """The degree of tensor parallelism."""
    degrees = [1]
    for model in models:
        data_ranks = dict(compat.fsdp_data_ranks(model))
        degrees += (
            _ranks_sharing_batch(p, data_ranks.get(id(p))) for p in stored.parameters(model)
        )
        # transformers shards plain tensors.
        sizes = (vars(module).get("_tp_size") for module in stored.modules(model))
        degrees += (size for size in sizes if isinstance(size, int))
    return max(degrees)


class Parallelism:
    def __init__(
        self, recorder: Recorder, job: Job, memory: MemoryWatch, device: DeviceWatch
    ) -> None:
        self.recorder = recorder
        self.collectives: CollectiveWatch | None = None
        self._job, self._memory, self._device = job, memory, device
        self._patches = Patches()
        self._noted: tuple[int, bool] | None = None
        self._keeps_sizes = False
        self.declared_degree = 1  # Of tensor parallelism, where only a framework knows it.
        self._first_step = recorder.last_step

    @guarded("ranks")
    def follow(self, models: list[torch.nn.Module], *, is_training: bool) -> None:
        """Called at each walk of the models. The first two come before any step is complete."""
        if self._noted is not None and self.recorder.last_step > self._first_step:
            return
        if self.recorder.last_step == self._first_step:
            self._job.meet_late(self.recorder, _MEETING_PATIENCE_S if is_training else 0)
        is_sharded = any(map(compat.is_fsdp, stored.modules(*models)))
        has_engine = any(map(compat.has_engine, models))
        if not (is_sharded or has_engine or group_placement()):
            return
        self._job.ranks_per_batch = max(ranks_per_batch(models), self.declared_degree)
        if self._noted != (traits := (self._job.ranks_per_batch, is_sharded)):
            self._noted = traits
            self.recorder.note_parallelism(*traits)
        if (fsdp := sys.modules.get(compat.FSDP_GROUP_MODULE)) is not None and is_sharded:
            self._wrap_fsdp(fsdp)
        for owner, name, category in engines.makers() if has_engine else ():
            self._patches.wrap(owner, name, self._making(category))
        if self.collectives is None and group_placement():
            self._count_collectives(models)
        if self.collectives is not None and is_training:
            self._time_on_device(
                self.collectives, is_sharded=is_sharded, is_zero=has_engine and not is_sharded
            )

    def _time_on_device(self, watch: CollectiveWatch, *, is_sharded: bool, is_zero: bool) -> None:
        from stepscope._torch.exposure import Exposure

        if watch.exposure is not None or (events := self._device.events) is None:
            return
        if is_zero or self._job.ranks_per_batch > 1:
            self.recorder.gap(
                "time.exposed_communication_s",
                "on a device, the waits of tensor parallelism and of DeepSpeed cannot be seen",
            )
        else:
            watch.has_ddp = not is_sharded
            watch.exposure = Exposure(self.recorder, events, is_sharded=is_sharded)

    def _count_collectives(self, models: list[torch.nn.Module]) -> None:
        from stepscope._torch.collectives import CollectiveWatch

        on_cpu = self._device.accelerator is None
        # Only Python can tell the bytes of a sparse gradient.
        is_dense = not any(vars(module).get("sparse") is True for module in stored.modules(*models))
        self.collectives = CollectiveWatch(
            self.recorder,
            lambda bucket: self._tag([bucket]),
            counts_gloo=on_cpu and is_dense and compat.has_only_gloo(),
        )
        if on_cpu:
            self.collectives.totals.tap_gloo()
        if self._keeps_sizes:
            self.collectives.totals.keep_sizes()

    def keep_sizes_of_collectives(self) -> None:
        self._keeps_sizes = True
        if self.collectives is not None:
            self.collectives.totals.keep_sizes()

    @guarded("memory")
    def _tag(self, gradients: Iterable[torch.Tensor]) -> None:
        self._memory.tag(gradients, Category.gradients)

    @guarded("memory")
    def _tag_whole_gradients(self, args: Any) -> None:
        """FSDP2 gives its reducing function a list of them."""
        is_listed = len(args) > 1 and isinstance(args[1], list)
        self._tag(args[1] if is_listed else engines.whole_gradients(args))

    def _wrap_fsdp(self, fsdp: Any) -> None:
        """Gathered parameters and whole gradients last less than a pass, so no walk sees them."""
        for method in compat.FSDP_GATHERING_METHODS:
            self._patches.wrap(fsdp.FSDPParamGroup, method, self._making(Category.parameters))
        self._patches.wrap(fsdp, compat.FSDP_REDUCE, self._making(Category.gradients))

    def _making(self, category: Category) -> Callable[[Any], Any]:
        """Wraps a function so that all it allocates has this category."""

        def make_wrapper(original: Any) -> Any:
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                if is_compiling() or not compat.works_for_training(self.recorder):
                    return original(*args, **kwargs)
                if category is Category.gradients:
                    self._tag_whole_gradients(args)
                try:
                    self.recorder.force_category(category)
                    return original(*args, **kwargs)
                finally:
                    self.recorder.force_category(None)

            compat.never_compile(wrapper.__code__, callees_too=False)
            return wrapper

        return make_wrapper

    def close(self) -> None:
        self._patches.remove()
        if self.collectives is not None:
            self.collectives.close()
