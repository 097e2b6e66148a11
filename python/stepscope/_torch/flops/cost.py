"""The FLOPs of a model, sorted by what each part grows with."""

from __future__ import annotations

from collections import defaultdict

from stepscope._core import Scale, Stream


class UnknownCostError(Exception):
    """Its message says why a model's FLOPs cannot be known."""


class Cost:
    def __init__(self) -> None:
        self._flops: defaultdict[tuple[Scale, Stream, Stream], float] = defaultdict(float)

    def add(
        self,
        scale: Scale,
        stream: Stream,
        multiplications: float,
        gradients: int,
        keys: Stream | None = None,
    ) -> None:
        """A product: two FLOPs a multiplication, and as many again for each operand's gradient."""
        key = scale, stream, stream if keys is None else keys
        self._flops[key] += 2 * multiplications * (1 + gradients)

    def rescale(self, stream: Stream, old: Scale, new: Scale) -> None:
        self._flops[new, stream, stream] += self._flops.pop((old, stream, stream), 0)

    def terms(self) -> list[tuple[Scale, Stream, Stream, float]]:
        return [(*key, flops) for key, flops in self._flops.items() if flops]
