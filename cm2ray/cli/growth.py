"""The commands that describe a model, compare two, and choose clips to label."""

import json
import sys
from typing import Annotated

import typer

from cm2ray.cli.arguments import AsJson, Manifest
from cm2ray.cli.datasets import Force, Out
from cm2ray.cli.inference import Exclude, IncludeTrained, Model, Part, Split, Tier, TrainedModel
from cm2ray.report import terminal


def info(model: Model, as_json: AsJson = False) -> None:
    """Show a model's classes, sensors, history and metrics."""
    from cm2ray import storage
    from cm2ray.model.description import describe_model
    from cm2ray.model.serialization import is_export, read_export_index, read_inference_metadata
    from cm2ray.report.model_summaries import print_model

    directory = storage.resolve_uri(model)
    description = describe_model(read_inference_metadata(directory))
    if is_export(directory):
        for name, graphs in read_export_index(directory).sensors.items():
            description["sensors"][name]["export"] = graphs.precision
    if as_json:
        print(json.dumps(description))
    else:
        print_model(terminal.create_console(sys.stdout), description)


def compare(
    old: Annotated[str, typer.Argument(help="The model in service, or its export.")],
    new: Annotated[str, typer.Argument(help="The model that would replace it, or its export.")],
    manifest: Manifest,
    tolerance: Annotated[
        float, typer.Option(min=0, help="The points of top-1 or event F1 that NEW may lose.")
    ] = 0,
    split: Split = "test",
    exclude_unreadable: Exclude = False,
    part: Part = "",
    include_trained_subjects: IncludeTrained = False,
    tier: Tier = "",
    as_json: AsJson = False,
) -> None:
    """Show what a new model fixed and regressed.

    The command exits with status 1 if NEW loses more than --tolerance against OLD.
    """
    from cm2ray.inference.compare import compare_models
    from cm2ray.inference.evaluate import EvaluationOptions
    from cm2ray.report.model_summaries import print_comparison

    options = EvaluationOptions(
        split,
        part,
        exclude_unreadable=exclude_unreadable,
        include_trained_subjects=include_trained_subjects,
        tier=tier,
    )
    stderr = terminal.create_console(sys.stderr)
    with terminal.show_progress(stderr, "score", "clips") as update_progress:
        content, notes = compare_models(old, new, manifest, options, tolerance, update_progress)
    for note in notes:
        stderr.print(note)
    if as_json:
        print(json.dumps(content))
    else:
        print_comparison(terminal.create_console(sys.stdout), content)
    if not content["passed"]:
        raise typer.Exit(1)


def suggest(
    model: TrainedModel,
    manifest: Manifest,
    out: Out,
    count: Annotated[int, typer.Option(help="How many clips to suggest.")] = 50,
    force: Force = False,
) -> None:
    """Choose what to label next.

    The command writes a manifest of the unlabelled clips or stretches whose labels would help
    most. Fill in its column label, and give it to `cm2ray update`.
    """
    from cm2ray.inference.suggest import suggest_clips

    stderr = terminal.create_console(sys.stderr)
    with terminal.show_progress(stderr, "score", "clips") as update_progress:
        suggestions = suggest_clips(model, manifest, count, update_progress)
    terminal.create_console(sys.stdout).print(suggestions.save(out, force))
