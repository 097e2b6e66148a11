"""Makes sampling with transformers' `generate` a phase inside the step, and counts its tokens."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_compiling

from stepscope import _core
from stepscope._guard import guarded
from stepscope._patches import Patches
from stepscope._torch import compat, hooks, transfer

if TYPE_CHECKING:
    from collections.abc import Sequence

    from stepscope._deferred import Deferred


def _setting(name: str, model: Any, kwargs: dict[str, Any]) -> Any:
    configs = kwargs.get("generation_config"), vars(model).get("generation_config")
    values = (kwargs.get(name), *(getattr(config, name, None) for config in configs))
    return next((value for value in values if value is not None), None)


def _completions(model: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
    """None if the result is not of the usual form."""
    sequences = result if isinstance(result, torch.Tensor) else getattr(result, "sequences", None)
    if not isinstance(sequences, torch.Tensor) or sequences.dim() != 2:
        return None
    if getattr(vars(model).get("config"), "is_encoder_decoder", False):
        prompt = kwargs.get("decoder_input_ids")
        return sequences[:, 1 if prompt is None else prompt.size(1) :]
    prompt = args[0] if args else kwargs.get("inputs", kwargs.get("input_ids"))
    if prompt is None:  # With no prompt at all, it begins with a token that was not sampled.
        return sequences[:, int(kwargs.get("inputs_embeds") is None) :]
    return sequences[:, prompt.size(1) :]


class Generation:
    def __init__(self, recorder: _core.Recorder, deferred: Deferred) -> None:
        self.recorder = recorder
        self.calls = 0  # Those that were counted.
        self._deferred = deferred
        self._tokens = _core.GeneratedTokens.start(recorder)
        self._scope = _core.PhaseScope(recorder, "generation", True)
        self._patches = Patches()
        self._is_inside = False

    def follow(self) -> None:
        """Called at each walk of the models, since transformers may be imported late."""
        mixin = getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", None)
        if mixin is not None:
            self._patches.wrap(mixin, "generate", self._as_phase)

    def _as_phase(self, original: Any) -> Any:
        # The pass for each token then finds a call open, and its hook returns at once.
        unseen = hooks.seen_as(hooks.listeners.unseen())(original)

        def wrapper(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or self._is_inside or not self.recorder.is_in_step_phase():
                return original(model, *args, **kwargs)
            try:
                self._is_inside = True
                with self._scope:
                    result = unseen(model, *args, **kwargs)
            finally:
                self._is_inside = False
            self._count(model, args, kwargs, result)
            return result

        compat.never_compile(wrapper.__code__, callees_too=False)
        return wrapper

    @guarded("tokens.generated")
    def _count(self, model: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        if (completions := _completions(model, args, kwargs, result)) is None:
            self.recorder.gap("tokens.generated", "a call of generate returned no token ids")
            return
        self.calls += 1
        slots, ends = completions.numel(), _setting("eos_token_id", model, kwargs)
        if ends is None or isinstance(ends, torch.Tensor):
            ends = [] if ends is None else ends.flatten()
        is_end = torch.zeros_like(completions, dtype=torch.bool)
        for end in [ends] if isinstance(ends, int) else ends:
            is_end |= completions == end
        # A row's first end was sampled, and what follows it is padding.
        tokens = (is_end.cumsum(1) - is_end.long() == 0).sum()
        if transfer.is_on_host(tokens):
            self._tokens.add(int(tokens), slots)
        else:
            self._deferred.add(tokens, lambda count: self._tokens.add(count, slots))

    def count_lists(self, completions: Sequence[Sequence[int]]) -> None:
        """For tokens that came from elsewhere, such as vLLM."""
        lengths = list(map(len, completions))
        self._tokens.add(sum(lengths), len(lengths) * max(lengths, default=0))

    def close(self) -> None:
        self._patches.remove()
