"""The command that prints the events of live feeds."""

import json
import re
import sys
from typing import Annotated

import typer

from cm2ray.cli.arguments import parse_named_values
from cm2ray.cli.inference import Model, Step, Threshold, Window
from cm2ray.errors import UserError
from cm2ray.report import terminal
from cm2ray.termination import request_stop_on_signal

_NAMED_VALUE = re.compile(r"[^=:/@]+=.")


def watch(
    model: Model,
    feeds: Annotated[
        list[str],
        typer.Argument(metavar="SENSOR=SOURCE...", help="A feed for any of the model's sensors."),
    ],
    window: Window = None,
    step: Step = None,
    threshold: Threshold = None,
    timeout: Annotated[
        float, typer.Option(min=0.1, help="Seconds without data until a sensor is reported.")
    ] = 5,
    as_json: Annotated[bool, typer.Option("--json", hidden=True)] = True,
) -> None:
    """Print the events of live feeds.

    Each event gives a line of JSON when it begins, and another when it ends.

    A camera or a microphone takes an RTSP or HTTP URL, a device or a recording. A time series
    takes lines of text from a pipe, from a growing file or, with -, from standard input.

    \b
    cm2ray watch runs/a/model rgb=rtsp://camera.local/stream
    cm2ray watch runs/a/model rgb=/dev/video0 wrist=wrist.csv
    """
    for number, argument in enumerate(feeds, 1):
        # The argument is not repeated, because it may be a URL with a password.
        if not _NAMED_VALUE.match(argument):
            raise UserError(f"Feed {number} is not of the form SENSOR=SOURCE, such as rgb=URL")
    arguments = parse_named_values(feeds, "SENSOR=SOURCE")
    from cm2ray.evaluation.segments import WindowSettings
    from cm2ray.inference.recognizer import load_for_inputs
    from cm2ray.live.watcher import Watcher

    if "://" in model and not model.startswith("s3://"):
        raise UserError("The first argument must be a model directory, and the feeds follow it")
    settings = WindowSettings(window, step, threshold)
    report = terminal.create_console(sys.stderr).print
    watcher = Watcher(load_for_inputs(model, arguments).model, arguments, settings, timeout, report)
    with request_stop_on_signal() as is_stopped:
        watcher.watch_feeds(lambda line: print(json.dumps(line), flush=True), is_stopped)
