"""The command line. Each command imports what it needs, so that the others start quickly."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Sequence
from functools import cache as cache_result
from typing import Annotated, NoReturn

import typer

from cm2ray.cli import (
    cache,
    datasets,
    generate,
    growth,
    inference,
    runs,
    serve,
    sync,
    training,
    watch,
)
from cm2ray.errors import UserError
from cm2ray.escaping import escape_control_characters, redact_uri_credentials
from cm2ray.installation import describe_missing_module, is_edge
from cm2ray.processors import THREAD_VARIABLES
from cm2ray.termination import exit_on_sigterm

_ALLOCATIONS_PER_COLLECTION = 100_000

app = typer.Typer(
    help="Recognize actions from cameras, wearables and microphones, and teach a new sensor from "
    "those that a model already has. To try it, start with `cm2ray generate data`.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def print_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        print(f"cm2ray {version('cm2ray-edge' if is_edge() else 'cm2ray')}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    """Declare the options that precede a command."""


_EDGE_COMMANDS = (inference.predict, watch.watch, growth.info)

for command in (
    training.continual,
    training.adapt,
    training.update,
    training.search,
    training.ablate,
    training.resume,
    runs.runs,
    inference.evaluate,
    inference.predict,
    inference.score,
    inference.export,
    watch.watch,
    serve.serve,
    growth.info,
    growth.compare,
    growth.suggest,
    datasets.check,
    sync.sync,
    cache.cache,
    generate.generate,
):
    app.command(hidden=is_edge() and command not in _EDGE_COMMANDS)(command)
app.add_typer(datasets.importers, name="import", hidden=is_edge())


def _exit_with_error(message: str) -> NoReturn:
    print(escape_control_characters(f"error: {redact_uri_credentials(message)}"), file=sys.stderr)
    sys.exit(2)


def _skip_final_collection() -> None:
    # Triton would print its objects as leaked.
    if "triton" not in sys.modules:
        gc.freeze()


@cache_result
def _tune_process() -> None:
    for name, value in THREAD_VARIABLES.items():
        os.environ.setdefault(name, value)
    # Importing torch creates many objects and no garbage. Collecting them while they are imported,
    # and again at exit, would take a fifth of a prediction's time.
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    atexit.register(_skip_final_collection)


def main(arguments: Sequence[str] | None = None) -> None:
    _tune_process()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with exit_on_sigterm():
            app(arguments, prog_name="cm2ray")
    except (UserError, OSError) as error:
        _exit_with_error(str(error))
    except ModuleNotFoundError as error:
        if not is_edge():
            raise
        _exit_with_error(describe_missing_module(error))
