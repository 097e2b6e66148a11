"""stepscope for torchtune's recipes."""

from stepscope._extras import needs

with needs("torch"):
    from stepscope.torchtune._logger import MetricLogger

__all__ = ["MetricLogger"]
