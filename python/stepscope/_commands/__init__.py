"""The subcommands that need Python. The native `stepscope` program hands them to `main`."""

from __future__ import annotations

import argparse
import importlib.util
import io
import sys
from typing import Any, NoReturn

_BAD_USAGE = 2
_INTERRUPTED = 130
_COMPLETE = "--complete="  # src/cli/arguments.hpp says what it asks.


class Parser(argparse.ArgumentParser):
    """Refuses bad usage in one line, as the native subcommands do."""

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}; see '{self.prog} --help'")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if args and args[0].startswith(_COMPLETE):
            self._complete(args[0].removeprefix(_COMPLETE))
            self.exit()
        return super().parse_known_args(args, namespace)

    def _complete(self, after: str) -> None:
        for action in self._actions:
            if after in action.option_strings:
                print("".join(f"{choice}\t\n" for choice in action.choices or ()), end="")
            elif not after and action.help != argparse.SUPPRESS:
                for name in (name for name in action.option_strings if name.startswith("--")):
                    print(f"{name}\t{(action.help or '') % vars(action)}")


def _write_utf8() -> None:
    """As the native subcommands do, whatever the locale."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def main() -> int:
    _write_utf8()
    command, *words = sys.argv[1:] or [""]
    try:
        if not command.isalpha() or importlib.util.find_spec(f"{__name__}.{command}") is None:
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
