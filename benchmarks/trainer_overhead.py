"""What StepscopeCallback adds to a Trainer step of about 10 ms, with every default on."""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import tempfile

from paired import Turns, added_share, step_times


def train(variant: str) -> None:
    turns = Turns()
    import torch
    import transformers

    class TakeTurns(transformers.TrainerCallback):
        def on_step_end(self, *args: object, **kwargs: object) -> None:
            turns.next()

    torch.set_num_threads(1)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    ids = torch.randint(256, (4096, 64))
    callbacks = [TakeTurns()]
    if variant == "stepscope":
        from stepscope.hf import StepscopeCallback

        callbacks.insert(0, StepscopeCallback(quiet=True))
    with tempfile.TemporaryDirectory() as directory:
        trainer = transformers.Trainer(
            model=transformers.LlamaForCausalLM(config),
            args=transformers.TrainingArguments(
                directory,
                max_steps=10**6,
                per_device_train_batch_size=4,
                logging_steps=10,
                save_strategy="no",
                use_cpu=True,
                disable_tqdm=True,
                report_to=[],
            ),
            train_dataset=[
                {"input_ids": row, "attention_mask": torch.ones_like(row), "labels": row}
                for row in ids
            ],
            callbacks=callbacks,
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2400)
    parser.add_argument("--launches", type=int, default=8)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        train(arguments.worker)
        return

    # glibc gives freed memory back and faults it in again in a pattern that depends on the heap's
    # layout. That differs between any two processes, by more than what is measured here.
    os.environ.update(MALLOC_TRIM_THRESHOLD_=str(2**30), MALLOC_MMAP_THRESHOLD_=str(2**25))
    variants = ("baseline", "baseline", "stepscope")
    commands = [[sys.executable, __file__, "--worker", variant] for variant in variants]
    rounds = arguments.rounds // arguments.launches
    launches = [step_times(commands, rounds, warm_up=30) for _ in range(arguments.launches)]
    totals = [[sum(launch[worker]) for launch in launches] for worker in range(len(variants))]
    median = statistics.median(step for launch in launches for step in launch[0])
    print(
        f"Trainer step: median {median / 1e6:.1f} ms; {len(launches)} launches of {rounds} rounds"
    )
    for name, series in (("baseline again", totals[1]), ("StepscopeCallback", totals[2])):
        share, low, high = added_share(totals[0], series)
        print(f"  {name:<18} {share:+.2%}  (95%: {low:+.2%} to {high:+.2%})")


if __name__ == "__main__":
    main()
