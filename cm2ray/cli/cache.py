"""The command that shows and prunes a cache."""

import json
import sys
from typing import Annotated

import typer

from cm2ray.cli.arguments import AsJson


def cache(
    directory: Annotated[
        str, typer.Argument(metavar="CACHE", help="A cache, such as runs/a/cache.")
    ],
    prune: Annotated[bool, typer.Option("--prune", help="Remove what no run uses.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a cache's size, and how much of it no run uses.

    A run uses what its latest command needed, for as long as its output directory exists.
    """
    from rich.filesize import decimal
    from rich.table import Column, Table

    from cm2ray.pipeline.cache_pruning import locate_cache, prune_cache, summarize_cache
    from cm2ray.report import terminal

    uri = locate_cache(directory)
    summary = prune_cache(uri) if prune else summarize_cache(uri)
    unused_size = summary.unused_sizes.total()
    if as_json:
        parts = {
            part: {"bytes": size, "unused_bytes": summary.unused_sizes[part]}
            for part, size in summary.sizes.most_common()
        }
        totals = {"bytes": summary.sizes.total(), "unused_bytes": unused_size}
        print(json.dumps(totals | {"pruned": prune, "parts": parts, "runs": summary.outputs}))
        return
    table = Table(
        "part", Column("size", justify="right"), Column("unused", justify="right"), box=None
    )
    for part, size in summary.sizes.most_common():
        table.add_row(part, decimal(size), decimal(summary.unused_sizes[part]))
    table.add_row("total", decimal(summary.sizes.total()), decimal(unused_size), style="bold")
    console = terminal.create_console(sys.stdout)
    console.print(table)
    for output in sorted(summary.outputs):
        console.print(f"Used by {output}")
    if prune:
        console.print(f"Removed {len(summary.unused_names)} file(s), {decimal(unused_size)}.")
    elif summary.unused_names:
        console.print("Add --prune to remove what is unused.")
