"""The commands that check a data set, or write its manifest."""

import json
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from cm2ray.cli.arguments import AsJson, Manifest, parse_named_values
from cm2ray.report import terminal

if TYPE_CHECKING:
    from cm2ray.data.importers.manifest_builder import ManifestBuilder


def check(
    manifest: Manifest,
    as_json: AsJson = False,
    sheet: Annotated[
        str | None, typer.Option(help="Write a PNG of some clips, as the model will see them.")
    ] = None,
    recipe: Annotated[
        str,
        typer.Option(help="The recipe that gives the labels' sentences and the sheet's frames."),
    ] = "laptop",
    tier: Annotated[
        str, typer.Option(help="The tier or observation of annotation files that have several.")
    ] = "",
) -> None:
    """Report every problem in a manifest and its files.

    The command decodes every file. It exits with status 2 if a problem would stop training.
    """
    from cm2ray import storage
    from cm2ray.config import load_settings
    from cm2ray.data import contact_sheet
    from cm2ray.data.check import check_manifest

    settings = load_settings(recipe, {"manifest": manifest, "output": ""})
    text = None if "text" in settings.foreign_keys else settings.text
    tier = tier or settings.annotations.tier
    if sheet:
        sheet = contact_sheet.validate_output_uri(storage.resolve_uri(sheet))
    error_console = terminal.create_console(sys.stderr)
    with terminal.show_progress(error_console, "decode", "recordings") as update_progress:
        report = check_manifest(manifest, update_progress, text, settings.method == "cm3t", tier)
    if as_json:
        print(json.dumps(report.as_json()))
    else:
        terminal.print_check(terminal.create_console(sys.stdout), report)
    if sheet and report.clips:
        contact_sheet.write_contact_sheet(sheet, report, settings.clip)
        error_console.print(f"Contact sheet: {sheet}")
    if report.stops_training:
        raise typer.Exit(2)


importers = typer.Typer(
    help="Write a manifest for a data set.", no_args_is_help=True, rich_markup_mode=None
)
Root = Annotated[str, typer.Argument(help="The directory into which the archives were unpacked.")]
Out = Annotated[str, typer.Option(help="The manifest to write.")]
Force = Annotated[bool, typer.Option("--force", help="Replace a different file at --out.")]


def _save_manifest(builder: ManifestBuilder, output_path: str, force: bool) -> None:
    terminal.create_console(sys.stdout).print(builder.save(output_path, force))


@importers.command()
def driveact(
    root: Root,
    out: Out,
    split: Annotated[
        int | None, typer.Option(help="One official split, 0 to 2, instead of all available ones.")
    ] = None,
    view: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]VIEW",
            help="A view to use instead of the Kinect streams, such as ceiling. Repeatable.",
        ),
    ] = None,
    force: Force = False,
) -> None:
    """Import Drive&Act's mid-level activities."""
    from cm2ray.data.importers.driveact import import_driveact

    assignments = [value if "=" in value else f"{value}={value}" for value in view or ()]
    views = parse_named_values(assignments, "NAME=VIEW")
    _save_manifest(import_driveact(root, views, split), out, force)


@importers.command()
def epic100(root: Root, out: Out, force: Force = False) -> None:
    """Import EPIC-KITCHENS-100's verbs and nouns."""
    from cm2ray.data.importers.epic100 import import_epic100

    _save_manifest(import_epic100(root), out, force)


@importers.command()
def udiva(root: Root, out: Out, force: Force = False) -> None:
    """Import UDIVA v0.5's personality traits."""
    from cm2ray.data.importers.udiva import import_udiva

    _save_manifest(import_udiva(root), out, force)


@importers.command()
def mpiigi(root: Root, out: Out, force: Force = False) -> None:
    """Import MPIIGroupInteraction's bodily behaviors."""
    from cm2ray.data.importers.mpiigi import import_mpiigi

    _save_manifest(import_mpiigi(root), out, force)


@importers.command()
def annotations(
    root: Annotated[str, typer.Argument(help="The directory of recordings and annotation files.")],
    out: Out,
    force: Force = False,
) -> None:
    """Pair uncut recordings with their annotation files by name."""
    from cm2ray.data.importers.annotations import import_annotations

    _save_manifest(import_annotations(root), out, force)


@importers.command()
def folders(
    root: Annotated[str, typer.Argument(help="The directory that has SENSOR/[SPLIT/]CLASS/CLIP.")],
    out: Out,
    tree: Annotated[
        list[str] | None,
        typer.Option(metavar="SENSOR=DIRECTORY", help="The root of a sensor's tree. Repeatable."),
    ] = None,
    force: Force = False,
) -> None:
    """Import clips that lie in a directory for each class."""
    from cm2ray.data.importers.folders import import_folders

    trees = parse_named_values(tree or (), "SENSOR=DIRECTORY")
    _save_manifest(import_folders(root, trees), out, force)
