"""The commands that use a finished model."""

import json
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from cm2ray.cli.arguments import AsJson, Manifest, parse_named_values
from cm2ray.errors import UserError
from cm2ray.report import terminal
from cm2ray.signals.settings import Views

if TYPE_CHECKING:
    from cm2ray.evaluation.segments import WindowSettings
    from cm2ray.inference.prediction import Prediction
    from cm2ray.inference.recognizer import Recognizer

_LONG_CLIP_FACTOR = 4

Model = Annotated[
    str, typer.Argument(help="A model directory, such as runs/demo/model, or its export.")
]
TrainedModel = Annotated[
    str, typer.Argument(help="A model directory, such as runs/demo/model. An export is rejected.")
]
ViewCount = Annotated[
    str,
    typer.Option(metavar="TxS", help="Average T samples in time by S crops (1 or 3) of a clip."),
]
Exclude = Annotated[
    bool, typer.Option("--exclude-unreadable", help="Skip unreadable clips instead of stopping.")
]
Split = Annotated[str, typer.Option(help="The rows to use: train, val, test or all.")]
Part = Annotated[
    str, typer.Option(help="The split column, such as split_1. By default, the model's own.")
]
IncludeTrained = Annotated[
    bool,
    typer.Option(
        "--include-trained-subjects",
        help="Also score new test clips of subjects that the model was trained on.",
    ),
]
Tier = Annotated[
    str, typer.Option(help="The tier of the annotation files. By default, the model's own.")
]
Timeline = Annotated[
    bool, typer.Option("--timeline", help="Label every moment of recordings of any length.")
]
Events = Annotated[
    bool, typer.Option("--events", help="Find the events in recordings of any length.")
]
Window = Annotated[
    float | None, typer.Option(help="Seconds in a window. By default, the model's own.")
]
Step = Annotated[
    float | None, typer.Option(help="Seconds between windows. By default, the model's own.")
]
Threshold = Annotated[
    float | None,
    typer.Option(
        help="The confidence, from 0 to 1, below which a window gives no event and its label is "
        "unknown. By default, the model's own."
    ),
]


def evaluate(
    model: Model,
    manifest: Manifest,
    split: Split = "test",
    views: ViewCount = "1x1",
    exclude_unreadable: Exclude = False,
    part: Part = "",
    include_trained_subjects: IncludeTrained = False,
    tier: Tier = "",
    as_json: AsJson = False,
) -> None:
    """Measure a model's accuracy on a manifest.

    Each sensor and each combination of sensors gets its own metrics.
    """
    parsed_views = Views.parse(views)
    from cm2ray.inference.evaluate import EvaluationOptions, evaluate_model

    options = EvaluationOptions(
        split, part, parsed_views, exclude_unreadable, include_trained_subjects, tier
    )
    stderr = terminal.create_console(sys.stderr)
    with terminal.show_progress(stderr, "score", "clips") as update_progress:
        result = evaluate_model(model, manifest, options, update_progress)
    for note in result.notes:
        stderr.print(note)
    if as_json:
        print(json.dumps(result.metrics))
    else:
        table = terminal.build_metrics_table({split: result.metrics})
        terminal.create_console(sys.stdout).print(table)


def predict(
    model: Model,
    clips: Annotated[
        list[str],
        typer.Argument(metavar="SENSOR=FILE...", help="A file for any of the model's sensors."),
    ],
    timeline: Timeline = False,
    events: Events = False,
    window: Window = None,
    step: Step = None,
    threshold: Threshold = None,
    out: Annotated[
        list[str] | None,
        typer.Option(
            help="Save the timeline or the events as .csv, .json, .eaf, .srt, .vtt, .png or .svg. "
            "Repeatable."
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the files at --out.")] = False,
    as_json: AsJson = False,
) -> None:
    """Recognize a clip, or find the events in a recording.

    \b
    cm2ray predict runs/a/model rgb=clip.mp4 depth=clip.mkv
    cm2ray predict runs/a/model rgb=drive.mp4 --timeline --out drive.srt --out drive.png
    cm2ray predict runs/a/model rgb=drive.mp4 --events --out drive.eaf
    """
    inputs = parse_named_values(clips, "SENSOR=FILE, such as rgb=clip.mp4")
    if windows := _parse_windows(timeline, events, window, step, threshold):
        _print_timeline(model, inputs, windows, events, out or [], force, as_json)
    elif out:
        raise UserError("--out needs --timeline or --events")
    else:
        _print_prediction(model, inputs, as_json)


def _parse_windows(timeline: bool, events: bool, *choices: float | None) -> WindowSettings | None:
    from cm2ray.evaluation.segments import WindowSettings

    if timeline and events:
        raise UserError("Give --timeline or --events, not both")
    if timeline or events:
        return WindowSettings(*choices)
    if any(choice is not None for choice in choices):
        raise UserError("--window, --step and --threshold need --timeline or --events")
    return None


def _print_prediction(model: str, inputs: Mapping[str, str], as_json: bool) -> None:
    from cm2ray.inference.recognizer import load_for_inputs

    recognizer = load_for_inputs(model, inputs)
    prediction = recognizer.predict(**inputs)
    stdout = terminal.create_console(sys.stdout)
    stderr = terminal.create_console(sys.stderr)
    for note in prediction.notes:
        stderr.print(note)
    if prediction.modalities:
        for caveat in _list_caveats(recognizer, prediction):
            stderr.print(caveat)
    if as_json:
        print(json.dumps(prediction.as_json()))
    elif prediction.values:
        for name, value in prediction.values.items():
            stdout.print(f"{value:10.4g}  {name}")
    elif prediction.probabilities:
        row_count = max(len(prediction.labels or ()), 5)
        for label, probability in list(prediction.probabilities.items())[:row_count]:
            stdout.print(f"{probability:6.1%}  {label}")
    else:
        stdout.print(prediction.label)


def _list_caveats(recognizer: Recognizer, prediction: Prediction) -> Iterator[str]:
    if unused := [name for name in recognizer.modalities if name not in prediction.modalities]:
        yield f"This prediction is without {', '.join(unused)}."
    seconds = prediction.seconds
    clip_seconds = recognizer.model.metadata.clip_seconds or math.inf
    if seconds and seconds > _LONG_CLIP_FACTOR * clip_seconds:
        yield (
            f"This is one prediction for {seconds:.0f} s, and the training clips lasted "
            f"{clip_seconds:.1f} s. For several actions, add --timeline or --events."
        )
    if not prediction.calibrated:
        yield "These probabilities are uncalibrated: no such labelled clips were held out."


def _print_timeline(
    model: str,
    inputs: Mapping[str, str],
    windows: WindowSettings,
    as_events: bool,
    out: Sequence[str],
    force: bool,
    as_json: bool,
) -> None:
    from cm2ray.inference.events import find_events
    from cm2ray.inference.recognizer import load_for_inputs
    from cm2ray.inference.sliding_window import find_segments
    from cm2ray.report.segment_writers import create_segment_writer

    writers = [create_segment_writer(path, force) for path in out]
    stderr = terminal.create_console(sys.stderr)
    recognizer = load_for_inputs(model, inputs)
    with terminal.show_progress(stderr, "timeline", "windows") as update_progress:
        find = find_events if as_events else find_segments
        segments = find(recognizer.model, inputs, windows, on_progress=update_progress)
    for write_segments in writers:
        write_segments(segments)
    for note in segments.notes:
        stderr.print(note)
    if as_json:
        print(json.dumps(segments.as_json()))
    else:
        terminal.print_segments(terminal.create_console(sys.stdout), segments)


def score(
    model: Model,
    manifest: Annotated[
        str, typer.Argument(help="A manifest, or a directory or bucket of recordings.")
    ],
    out: Annotated[str, typer.Option(help="The directory for the Parquet files.")],
    sensor: Annotated[
        str | None, typer.Option(help="The sensor of all the files in a directory.")
    ] = None,
    views: ViewCount = "1x1",
    timeline: Timeline = False,
    events: Events = False,
    window: Window = None,
    step: Step = None,
    threshold: Threshold = None,
    exclude_unreadable: Exclude = False,
    workers: Annotated[
        int | None, typer.Option(help="Copies of the model. By default, one for each GPU or CPU.")
    ] = None,
    device: Annotated[str, typer.Option(help="Where the model runs: auto, cpu or gpu.")] = "auto",
) -> None:
    """Predict for every clip of a manifest or bucket.

    The command runs on Ray Data, and writes Parquet files.
    """
    parsed_views = Views.parse(views)
    windows = _parse_windows(timeline, events, window, step, threshold)
    from cm2ray.pipeline.batch_scoring import ScoreOptions, score_source

    options = ScoreOptions(
        sensor, parsed_views, windows, exclude_unreadable, workers, device, events
    )
    score_source(model, manifest, out, options)


def export(
    model: TrainedModel,
    out: Annotated[str, typer.Option(help="The directory for the ONNX files.")],
    int8: Annotated[
        str | None,
        typer.Option(
            metavar="MANIFEST",
            help="Use int8 for each sensor that keeps 99% of its predictions on these clips.",
        ),
    ] = None,
) -> None:
    """Write a model as ONNX.

    The export runs without PyTorch, in cm2ray-edge or in your own programs.
    """
    from cm2ray.export.command import export_model

    export_model(model, out, int8, terminal.create_console(sys.stdout).print)
