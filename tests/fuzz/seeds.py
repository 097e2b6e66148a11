"""Writes real runs in the form of forged_run.hpp, for the fuzzer to start from.

Usage: seeds.py CORPUS [RUN...]. The format's fixtures and a fresh fine-tune are always among them.
"""

import collections
import random
import re
import struct
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

TESTS = Path(__file__).parents[1]
RECORD, NOTE, BLOCK_END, TORN_BLOCK, RING, LAUNCH = 0, 1, 3, 4, 5, 6
NOTE_TYPE = 1
WAYS = 10
EXTREME_VARINTS = [b"\0", b"\1", b"\xff" * 9 + b"\1", b"\xfe" + b"\xff" * 8 + b"\1"]
EXTREME_NUMBERS = [b"%d" % n for n in (0, -1, 2**31 - 1, -(2**31), 2**63 - 1, -(2**63), 10**40)]


def take_number(data: bytes) -> tuple[int, bytes]:
    size = next(i for i, byte in enumerate(data) if byte < 0x80) + 1
    return sum((byte & 0x7F) << 7 * i for i, byte in enumerate(data[:size])), data[size:]


def take_text(data: bytes) -> tuple[bytes, bytes]:
    size, data = take_number(data)
    return data[:size], data[size:]


def records_of(log: Path) -> Iterator[tuple[int, bytes]]:
    blocks = log.read_bytes()[12:]
    while blocks:
        end = 24 + struct.unpack_from("<I", blocks, 4)[0]
        payload, blocks = blocks[24:end], blocks[end:]
        while payload:
            kind, payload = take_number(payload)
            body, payload = take_text(payload)
            yield kind, body


def pieces_of(log: Path, process: int, most_of_a_type: int) -> Iterator[bytes]:
    seen: collections.Counter[int] = collections.Counter()
    for kind, body in records_of(log):
        seen[kind] += 1
        if kind == NOTE_TYPE:
            name, rest = take_text(body)
            json = take_text(rest)[0]
            if name == b"launch":
                yield bytes([LAUNCH]) + json
            else:
                yield bytes([NOTE + 8 * process]) + name + b" " + json
        elif seen[kind] <= most_of_a_type:
            yield bytes([RECORD + 8 * process, kind]) + body


def inputs_of(run: Path) -> Iterator[list[bytes]]:
    logs = sorted(run.glob("*.steplog"))
    for most in (2, 100):
        yield [piece for n, log in enumerate(logs) for piece in pieces_of(log, n % 4, most)]
    pieces = list(pieces_of(logs[0], 0, 4))
    killed = [piece for piece in pieces if not piece.startswith(b"\x01end ")]
    yield pieces + list(pieces_of(logs[0], 1, 3)) + list(pieces_of(logs[0], 2, 2))
    yield [*killed[:-3], bytes([BLOCK_END]), *killed[-3:], bytes([RING]) + bytes(96)]
    yield [*killed, bytes([TORN_BLOCK, 0, 0]), bytes([RING])]


def with_extremes(pieces: list[bytes], generator: random.Random) -> Iterator[bytes]:
    """Flipping bytes seldom makes the numbers that overflow, and never many at once."""
    chance = generator.choice([0.01, 0.05, 0.2])

    def replacing(choices: list[bytes]) -> Callable[[re.Match[bytes]], bytes]:
        return lambda found: generator.choice(choices) if generator.random() < chance else found[0]

    for piece in pieces:
        if piece[0] % 8 == RECORD:
            yield piece[:2] + re.sub(
                rb"[\x80-\xff]+[\0-\x7f]", replacing(EXTREME_VARINTS), piece[2:]
            )
        else:
            yield re.sub(rb"(?<=:)\d+", replacing(EXTREME_NUMBERS), piece)


def fine_tune(directory: Path) -> Path:
    sys.path.insert(0, str(TESTS / "python"))
    import torch

    import stepscope
    import tiny

    model = tiny.model(num_hidden_layers=1)
    optimizer = torch.optim.AdamW(model.parameters())
    config = {"optimizer": {"lr": 1e-4, "betas": [0.9, 0.99]}, "name": "é 実験"}
    with stepscope.start(directory, config=config, scan_step=2, quiet=True) as run:
        run.watch(model, optimizer)
        for step in range(40):
            loss = tiny.train_step(model, optimizer, tiny.batch())
            run.log({"loss": loss, "grad_norm": 1.0, "epoch": step / 20})
        with run.phase("checkpoint"), run.phase("upload"):
            run.log_artifact(__file__, kind="model")
    return run.directory


def main(corpus: Path, given: list[Path]) -> None:
    corpus.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        runs = [*sorted(TESTS.glob("fixtures/version-*/*")), fine_tune(Path(scratch)), *given]
        inputs = [pieces for run in runs for pieces in inputs_of(run)]
    generator = random.Random(0)
    inputs += [list(with_extremes(pieces, generator)) for pieces in inputs * 15]
    for number, pieces in enumerate(inputs):
        for way in range(WAYS):
            (corpus / f"seed-{number}-{way}").write_bytes(bytes([way]) + b"\n--\n".join(pieces))


if __name__ == "__main__":
    main(Path(sys.argv[1]), [Path(run) for run in sys.argv[2:]])
