"""The `ra` command. Nothing heavy is imported until a subcommand runs."""

import argparse
import difflib
import gc
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from lightning_modules.cli import design, evaluate, export, report, search, train

COMMANDS = {
    "design": design,
    "search": search,
    "train": train,
    "eval": evaluate,
    "report": report,
    "export": export,
}


def _parse(arguments: list[str]) -> argparse.Namespace:
    if arguments and arguments[0] in COMMANDS:
        command = COMMANDS[arguments[0]]
        parser = argparse.ArgumentParser(
            f"ra {arguments[0]}",
            description=command.__doc__,
            epilog=command.EXAMPLES,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        parser.add_argument("overrides", nargs="*", metavar=getattr(command, "ARGUMENTS", "key=value"))
        command.add_options(parser)
        return parser.parse_intermixed_args(arguments[1:], argparse.Namespace(command=command))

    listing = "\n".join(
        f"  {name:<8}{(module.__doc__ or '').splitlines()[0]}" for name, module in COMMANDS.items()
    )
    parser = argparse.ArgumentParser(
        "ra",
        usage="ra COMMAND [key=value ...]",
        description=f"Design, train and evaluate robust image classifiers.\n\ncommands:\n{listing}",
        epilog="`ra COMMAND --help` has examples. A bare `ra train` needs no download.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    if arguments and not arguments[0].startswith("-"):
        close = difflib.get_close_matches(arguments[0], COMMANDS, n=1)
        parser.error(
            f"unknown command {arguments[0]!r}. "
            + (f"Did you mean {close[0]!r}?" if close else "See --help.")
        )
    if parser.parse_args(arguments).version:
        from importlib.metadata import version

        print(f"ra-blocks {version('ra-blocks')}")
    else:
        parser.print_help()
    parser.exit()


@contextmanager
def _first_imports() -> Iterator[None]:
    """Hide torch and timm from the garbage collector, which would walk all their objects again and again."""
    if "torch" in sys.modules or not gc.isenabled():  # The process is a caller's own.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0, 1 after an error, or 128 plus the signal that stopped the command."""
    options = _parse(list(sys.argv[1:] if arguments is None else arguments))
    try:
        with _first_imports():
            from lightning_modules.runtime.console import report_error, set_up_output
            from lightning_modules.runtime.signals import Interrupted, interrupt, on_stop_signals
            from ra_blocks.core.devices import keep_freed_memory
            from ra_blocks.core.errors import memory_errors
    except KeyboardInterrupt:
        return 128 + signal.SIGINT

    keep_freed_memory()
    set_up_output()
    try:
        with on_stop_signals(interrupt), memory_errors("Choose a smaller model, or less data."):
            options.command.run(options)
    except Interrupted as stop:
        print("Stopped. The same command goes on from what was saved.", file=sys.stderr)
        return 128 + stop.signal_number
    except Exception as error:
        report_error(error)
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "LOCAL_WORLD_SIZE" in os.environ:
            from lightning_modules.runtime.processes import leave_at_once

            leave_at_once()
        return 1
    return 0
