"""The commands that train."""

from typing import Annotated

import typer

from cm2ray.errors import UserError

RunArguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[RECIPE] [KEY=VALUE]...",
        help="A recipe, and the settings that replace its values.",
    ),
]


def continual(arguments: RunArguments = None) -> None:
    """Train a model, or add sensors to one.

    The sensors are learned one after another, and the earlier ones teach the later ones.

    RECIPE is a YAML file or a shipped recipe: laptop, compact, laptop-clip, driveact, driveact-fast
    or demo. Start with laptop. Without a recipe and a manifest, the demo runs on generated clips.

    The key manifest names the table of your data, and output names the directory for the results.
    The key modalities lists the sensors, and base names a finished model to add them to.

    \b
    cm2ray continual laptop manifest=clips.csv 'modalities=[rgb,depth]' output=runs/a
    cm2ray continual laptop base=runs/a/model manifest=new.csv 'modalities=[ir]' output=runs/b
    """
    from cm2ray.config import load_settings, parse_arguments

    settings = load_settings(*parse_arguments(arguments or []), "cm2net")
    from cm2ray.pipeline.run import run_pipeline

    run_pipeline(settings)


def adapt(arguments: RunArguments = None) -> None:
    """Train a video model with side inputs, such as audio.

    This is CM3T: small plug-ins train inside a frozen Video Swin. Audio, optical flow, text or
    arrays may support the video, but cannot predict without it.

    RECIPE is a YAML file or a shipped recipe: cm3t-laptop (the default), epic100, udiva or mpiigi.
    The first of the modalities is the video.

    \b
    cm2ray adapt cm3t-laptop manifest=clips.csv 'modalities=[rgb,audio]' output=runs/a
    cm2ray adapt cm3t-laptop base=runs/a/model manifest=clips.csv 'modalities=[flow]' output=runs/b
    """
    from cm2ray.config import DEFAULT_CM3T_RECIPE, load_settings, parse_arguments

    settings = load_settings(*parse_arguments(arguments or [], DEFAULT_CM3T_RECIPE), "cm3t")
    from cm2ray.pipeline.run import run_pipeline

    run_pipeline(settings)


def update(arguments: RunArguments = None) -> None:
    """Add classes or more clips to a finished model.

    The manifest has only the new clips. The earlier ones are not needed.

    \b
    cm2ray update base=runs/a/model manifest=new.csv output=runs/b
    """
    from cm2ray.config import DEFAULT_UPDATE_RECIPE, load_settings, parse_arguments

    settings = load_settings(*parse_arguments(arguments or [], DEFAULT_UPDATE_RECIPE), "cm2net")
    from cm2ray.pipeline.update.run import run_update

    run_update(settings)


def search(arguments: RunArguments = None) -> None:
    """Search for better settings with Ray Tune.

    The command takes the arguments of continual or adapt. By default, it varies the loss weights
    and the adapters' bottlenecks. Each sensor gets search.trials trials.

    \b
    cm2ray search laptop manifest=clips.csv output=runs/s search.trials=6
    cm2ray search demo 'search.space.train.lr={low: 1e-4, high: 1e-2, log: true}'
    """
    from cm2ray.config import load_settings, parse_arguments

    settings = load_settings(*parse_arguments(arguments or []))
    from cm2ray.pipeline.search.search import run_search

    run_search(settings)


def ablate(arguments: RunArguments = None) -> None:
    """Measure what each part of the method gains.

    The command takes the arguments of continual or adapt. It trains each variant on your data with
    ablate.seeds seeds.
    """
    from cm2ray.config import load_settings, parse_arguments

    settings = load_settings(*parse_arguments(arguments or []))
    from cm2ray.pipeline.run import run_ablation

    run_ablation(settings)


def resume(
    output: Annotated[str, typer.Argument(metavar="OUTPUT", help="The run's output directory.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="The settings to change.")
    ] = None,
) -> None:
    """Continue an interrupted run.

    The run keeps the command and the settings that it recorded. Only the keys that decide how it
    executes may change, such as workers, zero, device and cache.

    \b
    cm2ray resume s3://bucket/runs/a workers=2
    """
    from cm2ray.config import parse_arguments

    recipe, overrides = parse_arguments(arguments or [])
    if recipe is not None:
        raise UserError(f"{recipe!r} is not of the form key=value")
    from cm2ray.pipeline import resuming

    resuming.resume(output, **overrides)
