"""The command that writes the tutorial's recordings."""

import sys
from typing import Annotated

import typer

from cm2ray.report import terminal


def generate(
    directory: Annotated[str, typer.Argument(help="The directory for the recordings.")],
) -> None:
    """Write annotated recordings to try cm2ray on.

    They show a disc that makes gestures, as a camera and a wristband record it. The command never
    replaces a file.
    """
    from cm2ray import storage
    from cm2ray.data.demo_recordings import generate_recordings

    names = generate_recordings(storage.resolve_uri(directory))
    terminal.create_console(sys.stdout).print(f"{directory} has {', '.join(names)}")
