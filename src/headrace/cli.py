"""The `headrace` command."""

import argparse
import json
import sys
from collections.abc import Mapping, Sequence

from headrace import __version__
from headrace.bench import command as bench
from headrace.core.errors import HeadraceError, OptionError, OptionTypeError
from headrace.policies.storage.checkpoint import describe_checkpoint
from headrace.policies.storage.manifest import is_checkpoint


def _print_nested(summary: Mapping[str, object], indent: str = "") -> None:
    width = max(map(len, summary), default=0)
    for name, value in summary.items():
        if isinstance(value, Mapping) and any(isinstance(item, Mapping) for item in value.values()):
            print(f"{indent}{name}")
            _print_nested(value, indent + "  ")
        elif isinstance(value, Mapping):
            print(f"{indent}{name:{width}}  {', '.join(f'{key} {_shown(item)}' for key, item in value.items())}")
        else:
            print(f"{indent}{name:{width}}  {_shown(value)}")


def _shown(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.6g}"
    return f"{value:,}" if type(value) is int else "none" if value is None else str(value)


def _inspect(args: argparse.Namespace) -> None:
    if is_checkpoint(args.path):
        summary = {"kind": "checkpoint", **describe_checkpoint(args.path)}
    else:
        from headrace.replay.offline.summary import describe_recording  # It needs the extra `offline`.

        summary = {"kind": "recording", **describe_recording(args.path)}
    if args.json:
        print(json.dumps(summary))
    else:
        _print_nested(summary)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="headrace", description="Feeds a reinforcement-learning learner.")
    parser.add_argument("--version", action="version", version=f"headrace {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    benching = commands.add_parser("bench", help="measure throughput, and name the bottleneck")
    bench.add_arguments(benching)
    benching.set_defaults(run=bench.run)
    inspecting = commands.add_parser("inspect", help="summarise a recording or a checkpoint")
    inspecting.add_argument("path", metavar="PATH", help="a file, a folder or a URI")
    inspecting.add_argument("--json", action="store_true", help="print one JSON object")
    inspecting.set_defaults(run=_inspect)
    args = parser.parse_args(argv)
    try:
        args.run(args)
    except HeadraceError as error:
        print(f"headrace: {error}", file=sys.stderr)
        return 2 if isinstance(error, OptionError | OptionTypeError) else 1
    except KeyboardInterrupt:
        print("headrace: interrupted", file=sys.stderr)
        return 130
    return 0
