"""Models and runs whose FLOPs are counted."""

import contextlib

import torch
from torch import nn

import stepscope
import tiny

EAGER = {"attn_implementation": "eager"}


def model(architecture, **overrides):
    return tiny.model(architecture, **EAGER | overrides)


def huge(*sizes, dtype=torch.float32):
    """Its layers cost 4 FLOPs a weight and slot for the first, and 6 for any other."""
    return nn.Sequential(*(nn.Linear(*size, False, "meta", dtype) for size in sizes))


def loss_of(network, batch):
    return network(**batch).loss if isinstance(batch, dict) else network(batch).sum()


@contextlib.contextmanager
def training(directory, network, **options):
    """Gives the run, and a function that takes a step over some micro-batches."""
    optimizer = torch.optim.SGD(network.parameters(), lr=0)

    def step(*batches):
        for batch in batches:
            loss_of(network, batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    with stepscope.start(directory, quiet=True, **options) as run:
        run.watch(network, optimizer)
        yield run, step


def summary_of(directory):
    return stepscope.load(directory).summary()
