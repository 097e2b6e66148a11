"""Tells the recorder which module is running, during scanned steps only.

Nothing is put on the model, so it copies and pickles as before. In forward, torch's module call is
wrapped for as long as the pass lasts. Backward runs the nodes that forward made, and autograd
numbers them in order, so a node's number tells which module made it.
"""

from __future__ import annotations

import bisect
import functools
import math
from typing import TYPE_CHECKING, Any

import torch

from stepscope._core import Recorder
from stepscope._guard import guarded
from stepscope._patches import Patches
from stepscope._torch import compat, models
from stepscope._torch.memory import host_storages, tensors_in

if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

_NO_MODULE, _LOSS = 0, 1


def _last_layer(model: Any) -> Any:
    """What a transformers model runs after this is its loss."""
    if not hasattr(type(model), "get_output_embeddings"):
        return None
    children = list(model.children())
    if model.base_model is model or len(children) < 2:
        return None
    output = model.get_output_embeddings()
    return next((child for child in children if output in child.modules()), children[-1])


class ModuleScan:
    """One step. Between its passes it has no hook in place, and it keeps no tensor."""

    def __init__(self, recorder: Recorder, watched: Sequence[torch.nn.Module]) -> None:
        self.recorder = recorder
        self.step = recorder.last_step + 1
        self._ids: dict[int, int] = {}  # By the id of each module.
        self._last_layers: set[int] = set()
        names = ["", "(loss)"]
        for outermost in watched:
            model = models.layers_of(outermost)[-1]
            self._last_layers.add(id(_last_layer(model)))
            for name, module in model.named_modules():
                if len(names) < Recorder.Scan.MAX_MODULES:
                    self._ids[id(module)] = len(names)
                    names.append(name or f"({type(module).__name__})")
        self._native = Recorder.Scan(recorder, names)
        self._patches = Patches()
        self._current = _NO_MODULE
        self._in_backward = False
        self._first_nodes: list[int] = []  # Of each stretch of forward,
        self._makers: list[int] = []  # and the module that ran in it.

    def _enter(self, module: int, *_: object) -> None:
        self._current = module
        self._native.enter(module, self._in_backward)
        if not self._in_backward:
            self._first_nodes.append(compat.next_node_number())
            self._makers.append(module)

    def _add_shape(
        self, module: int, shape: Sequence[int], dtype: torch.dtype, *, is_weight: bool = False
    ) -> None:
        name = str(dtype).removeprefix("torch.")
        self._native.add_shape(module, math.prod(shape) * dtype.itemsize, is_weight, name, shape)

    @guarded("memory.modules")
    def _enter_call(self, module: torch.nn.Module) -> int | None:
        """Returns the module to go back to."""
        if (entered := self._ids.get(id(module))) is None:
            return None
        outer = self._current
        self._enter(entered)
        return _LOSS if id(module) in self._last_layers else outer

    @guarded("memory.modules")
    def _leave_call(self, module: torch.nn.Module, result: Any, outer: int) -> None:
        for tensor in tensors_in(result):
            if not tensor.is_nested:
                self._add_shape(self._ids[id(module)], tensor.shape, tensor.dtype)
        self._enter(outer)

    def _around_call(self, original: Any) -> Any:
        def wrapper(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or (outer := self._enter_call(module)) is None:
                return original(module, *args, **kwargs)
            result = None
            try:
                result = original(module, *args, **kwargs)
            finally:
                self._leave_call(module, result, outer)
            return result

        compat.never_compile(wrapper.__code__, callees_too=False)
        return wrapper

    def forward_begin(self, called: torch.nn.Module) -> None:
        # PEFT goes round the call of the model inside it.
        self._enter(self._ids.get(id(models.layers_of(called)[-1]), _NO_MODULE))
        self._patches.wrap(torch.nn.Module, compat.MODULE_CALL, self._around_call)

    def forward_end(self) -> None:
        self._patches.remove()
        self._enter(_LOSS)

    @guarded("memory.modules")
    def hook_graph(self, losses: Any) -> None:
        self._enter(_NO_MODULE)
        waiting = [loss.grad_fn for loss in tensors_in(losses) if loss.grad_fn is not None]
        seen = set(waiting)
        made: list[tuple[int, int, Any]] = []
        while waiting:
            node = waiting.pop()
            inputs = [source for source, _ in node.next_functions if source is not None]
            waiting += {source for source in inputs if source not in seen}
            seen.update(inputs)
            if inputs:  # The rest only store a parameter's gradient.
                number = compat.node_number(node)
                stretch = bisect.bisect_right(self._first_nodes, number) - 1
                made.append((number, self._makers[stretch] if stretch >= 0 else _NO_MODULE, node))
        for _, module, node in sorted(made, key=lambda entry: entry[0]):
            node.register_prehook(functools.partial(self._enter, module))
            # Forward made its results, and backward will make gradients shaped like its inputs.
            for source in (node, *(source for source, _ in node.next_functions if source)):
                for shape, dtype in compat.result_shapes(source):
                    self._add_shape(module, shape, dtype)
        self._first_nodes.clear()
        self._makers.clear()

    def backward_begin(self) -> None:
        self._in_backward = True
        self._enter(_NO_MODULE)
        # Checkpointing calls modules again.
        self._patches.wrap(torch.nn.Module, compat.MODULE_CALL, self._around_call)

    def pause(self) -> None:
        """Marks a moment after which no module is running."""
        self._patches.remove()
        self._in_backward = False
        self._enter(_NO_MODULE)

    @guarded("memory.modules")
    def assign_weights(self, watched: Iterable[torch.nn.Module], optimizers: list[Any]) -> None:
        """Gives each parameter, with its gradient and state, to the first module that has it."""
        states = [getattr(optimizer, "state", {}) for optimizer in optimizers]
        seen: set[int] = set()
        for module in (module for model in watched for module in model.modules()):
            owner = self._ids.get(id(module), _NO_MODULE)
            for weight in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                if id(weight) in seen:
                    continue
                seen.add(id(weight))
                gradient = weight.grad if weight.is_leaf else None
                for tensor in tensors_in([weight, gradient, [s.get(weight) for s in states]]):
                    for part in compat.dense_parts(tensor):
                        self._add_shape(owner, part.shape, part.dtype, is_weight=True)
                    for storage in host_storages([tensor]):
                        self._native.assign(owner, storage.data_ptr())

    def finish(self) -> None:
        self._patches.remove()
        self._native.finish()
