"""The `envoi` command. Its flags are public; the Python names in this package are not.

A command is a module with a docstring, `add_arguments(parser)` and `run(arguments)`, which returns
the exit status. All are imported at each start, so they import torch and the like only in `run`.
"""

import argparse
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

from envoi.cli._errors import FAILURE, Parser, UsageError, explain
from envoi.cli._output import print_error

_COMMANDS = ("devices", "generate", "transcribe")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    arguments = _make_parser().parse_args(argv)
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python would flush again as it exits, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:
        message = explain(error)
        if message is None or arguments.traceback:
            raise
        print_error(arguments, message)
        return UsageError.STATUS if isinstance(error, UsageError) else FAILURE
    return status


def _make_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="envoi", description="Runs a PyTorch model, exported once, on MLX, CUDA or the CPU."
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name in _COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        description = module.__doc__ or ""
        command = commands.add_parser(
            name, help=description.partition("\n")[0], description=description
        )
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print one JSON object")
        command.add_argument(
            "--traceback", action="store_true", help="show where an error was raised"
        )
        command.set_defaults(run=module.run)
    return parser
