"""The `headrace` command."""

import argparse
import json
import os
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

from headrace import __version__
from headrace.bench import command as bench
from headrace.core.errors import HeadraceError, OptionError, OptionTypeError
from headrace.core.redaction import redacted

_CLOSED_PIPE = 141
"""What a shell reports for any program that SIGPIPE ends."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(redacted(message))  # The message quotes the arguments, which may hold a URI's secrets.


def _print_nested(summary: Mapping[str, object], indent: str = "") -> None:
    width = max(map(len, summary), default=0)
    for name, value in summary.items():
        if not isinstance(value, Mapping):
            print(f"{indent}{name:{width}}  {_shown(value)}")
        elif _fits_one_line(value):
            print(f"{indent}{name:{width}}  {', '.join(f'{key} {_shown(item)}' for key, item in value.items())}")
        else:
            print(f"{indent}{name}")
            _print_nested(value, indent + "  ")


def _fits_one_line(part: Mapping[str, object]) -> bool:
    """A policy's description, which names its connectors, is too long for that."""
    return "connectors" not in part and not any(isinstance(value, Mapping) for value in part.values())


def _shown(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.6g}"
    if type(value) is int:
        return f"{value:,}"
    return "none" if value is None else str(value)


def _inspect(args: argparse.Namespace) -> int:
    from headrace.inspection import describe  # The other commands need not wait for its imports.

    summary = describe(args.path)
    try:
        if args.json:
            print(json.dumps(summary))
        else:
            _print_nested(summary)
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes once more as it exits, and would report that.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _CLOSED_PIPE
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="headrace", description="Feeds a reinforcement-learning learner.")
    parser.add_argument("--version", action="version", version=f"headrace {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    benching = commands.add_parser("bench", help="measure throughput, and show where the time goes")
    bench.add_arguments(benching)
    benching.set_defaults(run=bench.run)
    inspecting = commands.add_parser("inspect", help="summarise a recording, checkpoint, saved stream or buffer")
    inspecting.add_argument("path", metavar="PATH", help="a file, a folder or a URI")
    inspecting.add_argument("--json", action="store_true", help="print one JSON object")
    inspecting.set_defaults(run=_inspect)
    args = parser.parse_args(argv)
    try:
        return int(args.run(args) or 0)
    except HeadraceError as error:
        print(f"headrace: {error}", file=sys.stderr)
        return 2 if isinstance(error, OptionError | OptionTypeError) else 1
    except KeyboardInterrupt:
        print("headrace: interrupted", file=sys.stderr)
        return 130
