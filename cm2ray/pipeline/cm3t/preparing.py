"""CM3T's checks of the settings and the manifest, which need no cluster and no decoding."""

from collections.abc import Collection, Sequence

from cm2ray.config import Settings
from cm2ray.data.settings import TaskSettings
from cm2ray.errors import UserError
from cm2ray.model.cm3t.metadata import CM3TMetadata
from cm2ray.networks import pretrained
from cm2ray.pipeline.base import build_split_options, open_base
from cm2ray.pipeline.cm3t.datasets import load_datasets
from cm2ray.pipeline.context import Context
from cm2ray.pipeline.preparing import create_contexts, locate_manifest
from cm2ray.pipeline.workspace import Workspace


def prepare_run(settings: Settings) -> list[Context]:
    workspace = Workspace(settings)
    base = open_base(settings, workspace)
    if settings.carry and not base:
        raise UserError("carry needs a model to take the cross-attention from: add base=MODEL")
    extended_model = base.get_metadata(CM3TMetadata) if base and not settings.carry else None
    if extended_model:
        settings = _adopt_base_settings(settings, extended_model)
    else:
        _require_backbone_weights(settings.backbone.weights)
    if settings.train.balanced and settings.task.kind != "single_label":
        raise UserError(
            f"train.balanced is for one label a clip, and task.kind is {settings.task.kind}"
        )

    options = build_split_options(workspace, base)
    path = locate_manifest(settings, workspace)
    datasets = load_datasets(path, settings, extended_model, options, workspace)
    video, *sides = datasets[0].manifest.modalities
    base_sides = base.metadata.sides if base else {}
    _validate_sides(settings, sides, base_sides)
    contexts = create_contexts(datasets, settings, workspace, base)
    for name in settings.sides.keys() & base_sides:
        workspace.console.print(f"sides.{name} has no effect: the base decides how {name} is read.")
    description = f"{len(datasets[0].clips)} clips, {settings.task.kind}, {video}"
    if sides:
        names = (name if name in base_sides else _describe_side(settings, name) for name in sides)
        description += f" with {', '.join(names)}"
    workspace.console.print(description)
    return contexts


def _adopt_base_settings(settings: Settings, base: CM3TMetadata) -> Settings:
    task = {
        "kind": base.task.kind,
        "columns": base.task.columns,
        "by_subject": base.task.by_subject,
    }
    adopted = settings.apply_overrides({"clip": base.clip, "task": task})
    if settings.task not in (adopted.task, TaskSettings()):
        raise UserError("task: it differs from the base's. To learn another task, add carry=true")
    return adopted


def _require_backbone_weights(name: str) -> None:
    if name == "random":
        return
    try:
        pretrained.locate_weights(name, pretrained.SAFETENSORS)
    except UserError as error:
        raise UserError(
            f"backbone.weights: {error}. docs/cm3t.md says where to get the recipes' files"
        ) from None


def _validate_sides(settings: Settings, sides: Sequence[str], base_sides: Collection[str]) -> None:
    if settings.carry and set(sides).isdisjoint(base_sides):
        listing = ", ".join(base_sides) or "none"
        raise UserError(f"carry: modalities names none of the base's side modalities ({listing})")
    for name in sides:
        if name in base_sides:
            continue
        if source := settings.get_side_settings(name).get_weights_source(name):
            pretrained.locate_weights(source, pretrained.SAFETENSORS)


def _describe_side(settings: Settings, name: str) -> str:
    kind = settings.get_side_settings(name).infer_kind(name)
    return name if name == kind else f"{name} ({kind})"
