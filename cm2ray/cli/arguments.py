"""Arguments that several commands take."""

from collections.abc import Sequence
from typing import Annotated

import typer

from cm2ray.errors import UserError

Manifest = Annotated[str, typer.Argument(help="A table with a row for each clip or recording.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON alone on standard output.")]


def parse_named_values(arguments: Sequence[str], form: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for argument in arguments:
        name, _, value = argument.partition("=")
        if not (name and value):
            raise UserError(f"{argument!r} is not of the form {form}")
        if name in pairs:
            raise UserError(f"{name} is specified twice")
        pairs[name] = value
    return pairs
