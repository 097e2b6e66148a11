"""The subcommands that need Python. The native `stepscope` program hands them to `main`."""

from __future__ import annotations

import argparse
import importlib
import sys
from typing import NoReturn

_COMMANDS = ("demo",)
_BAD_USAGE = 2
_INTERRUPTED = 130


class Parser(argparse.ArgumentParser):
    """Refuses bad usage in one line, as the native subcommands do."""

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}; see '{self.prog} --help'")


def main() -> int:
    command, *words = sys.argv[1:] or [""]
    try:
        if command not in _COMMANDS:
            raise ValueError(
                "this script is a part of the stepscope program; run 'stepscope --help'"
            )
        code: int = importlib.import_module(f"{__name__}.{command}").main(words)
    except (ValueError, ModuleNotFoundError) as error:
        print(f"stepscope: {error}", file=sys.stderr)
        return _BAD_USAGE
    except KeyboardInterrupt:
        return _INTERRUPTED
    return code
