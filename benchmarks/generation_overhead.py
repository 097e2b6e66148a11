"""What stepscope adds to each generated token, on a model so small that any cost would show.

Calls of `generate` with and without a watching run alternate in one process.
"""

from __future__ import annotations

import contextlib
import statistics
import tempfile
import time

import torch
import transformers

import stepscope

TOKENS, PAIRS = 64, 200


def token_ns(model: transformers.LlamaForCausalLM, *, measured: bool) -> float:
    prompts = torch.ones(4, 8, dtype=torch.long)
    with contextlib.ExitStack() as stack:
        if measured:
            directory = stack.enter_context(tempfile.TemporaryDirectory())
            stack.enter_context(stepscope.start(directory, quiet=True)).watch(model)
        model.generate(prompts, max_new_tokens=TOKENS, min_new_tokens=TOKENS)
        began = time.thread_time_ns()
        model.generate(prompts, max_new_tokens=TOKENS, min_new_tokens=TOKENS)
        return (time.thread_time_ns() - began) / TOKENS


def main() -> None:
    torch.set_num_threads(1)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        vocab_size=128, num_attention_heads=4, pad_token_id=0, **sizes
    )
    model = transformers.LlamaForCausalLM(config).eval()
    pairs = [
        {
            measured: token_ns(model, measured=measured)
            for measured in (pair % 2 == 0, pair % 2 == 1)
        }
        for pair in range(PAIRS)
    ]
    added = sorted(pair[True] / pair[False] - 1 for pair in pairs)
    reach = round(PAIRS**0.5)  # Ranks on either side of the median that make its 95% interval.
    low, middle, high = (added[PAIRS // 2 + offset] for offset in (-reach, 0, reach))
    plain_us = statistics.median(pair[False] for pair in pairs) / 1000
    print(
        f"A token takes {plain_us:.0f} µs; stepscope adds {middle:+.1%} ({low:+.1%} to {high:+.1%})"
    )


if __name__ == "__main__":
    main()
