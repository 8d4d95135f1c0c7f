"""The command that finds the sensors' offsets and drifts."""

import json
import sys

from cm2ray.cli.arguments import AsJson, Manifest
from cm2ray.cli.datasets import Force, Out
from cm2ray.report import terminal


def sync(manifest: Manifest, out: Out, force: Force = False, as_json: AsJson = False) -> None:
    """Find the offset and the drift between sensors.

    The command compares each sensor with the first of its row, and writes the manifest again with
    the result. It exits with status 2 if two recordings of a row are unrelated.
    """
    from cm2ray.data.synchronization.command import synchronize_manifest

    console = terminal.create_console(sys.stdout)
    error_console = terminal.create_console(sys.stderr)
    with terminal.show_progress(error_console, "compare", "pairs") as update_progress:
        result = synchronize_manifest(manifest, update_progress)
    if as_json:
        print(json.dumps(result.as_json()))
    else:
        console.print("\n".join(result.format_lines()))
    for warning in result.save(out, force):
        error_console.print(f"warning: {warning}")
    if not as_json:
        console.print(f"Wrote {out}")
