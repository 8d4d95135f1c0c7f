"""CM²-Net's checks of the settings and the manifest, which need no cluster and no decoding."""

from collections.abc import Collection, Iterable, Sequence

from cm2ray.config import Settings
from cm2ray.errors import UserError, suggest_name
from cm2ray.model.cm2net.metadata import CM2NetMetadata
from cm2ray.networks import pretrained
from cm2ray.networks.transformers_loading import load_transformers_backbone
from cm2ray.pipeline.base import build_split_options, open_base
from cm2ray.pipeline.cm2net.datasets import load_datasets
from cm2ray.pipeline.context import Context
from cm2ray.pipeline.dataset import Dataset
from cm2ray.pipeline.preparing import create_contexts, locate_manifest
from cm2ray.pipeline.workspace import Workspace


def prepare_run(settings: Settings) -> list[Context]:
    workspace = Workspace(settings)
    base = open_base(settings, workspace)
    all_settings = [settings, *map(settings.get_sensor_settings, settings.sensors)]
    weights = {sensor_settings.encoder.weights for sensor_settings in all_settings}
    if not base:
        weights.add(settings.text.weights)
    require_weights(weights)
    datasets = load_datasets(
        locate_manifest(settings, workspace),
        settings,
        base.get_metadata(CM2NetMetadata) if base else None,
        build_split_options(workspace, base),
        workspace,
    )
    dataset = datasets[0]
    settings = _choose_encoders(settings, dataset)
    _validate_names(settings, datasets)
    _validate_transformers_backbones(settings, dataset.new_sensors)
    contexts = create_contexts(datasets, settings, workspace, base)
    for name in settings.sensors.keys() & dataset.base_modalities:
        workspace.console.print(f"sensors.{name} has no effect: the base has learned {name}.")
    order = " then ".join(dataset.new_sensors)
    if base:
        order += f", after the base's {', '.join(dataset.base_modalities)}"
    workspace.console.print(f"{len(dataset.clips)} clips, {len(dataset.classes)} classes, {order}")
    return contexts


def _choose_encoders(settings: Settings, dataset: Dataset) -> Settings:
    """Tables and audio get the 1-D encoder, and cameras that of the recipe."""
    kinds = {name: dataset.manifest.kinds[name] for name in dataset.new_sensors}
    settings = settings.add_series_defaults(name for name in kinds if kinds[name] != "video")
    for name, kind in kinds.items():
        encoder_type = settings.get_sensor_settings(name).encoder.type
        if (encoder_type == "series") == (kind == "video"):
            raise UserError(f"encoder.type is {encoder_type} for {name}, whose files are {kind}")
    return settings


def require_weights(names: Iterable[str]) -> None:
    for name in names:
        if name != "random":
            pretrained.locate_weights(name)


def _validate_transformers_backbones(settings: Settings, sensors: Iterable[str]) -> None:
    """Load each distinct backbone once, so that one that does not fit starts no cluster."""
    all_settings = map(settings.get_sensor_settings, sensors)
    for encoder, clip in dict.fromkeys((each.encoder, each.clip) for each in all_settings):
        if encoder.type == "transformers":
            load_transformers_backbone(encoder, clip.size, clip.frames)


def _validate_names(settings: Settings, datasets: Sequence[Dataset]) -> None:
    """Check each setting that names a sensor or a class."""
    dataset = datasets[0]
    all_settings = list(map(settings.get_sensor_settings, dataset.new_sensors))
    prompt_sources: set[str] = set()
    origins = set()
    for sensor_settings in all_settings:
        prompt_sources.update(sensor_settings.loss.omega)
        if sensor_settings.encoder.start_from:
            origins.add(sensor_settings.encoder.start_from)
    classes = {label for dataset in datasets for label in dataset.classes}
    _require_names("sensors", settings.sensors, [*dataset.base_modalities, *dataset.new_sensors])
    _require_names("loss.omega", prompt_sources, dataset.sensors)
    _require_names("encoder.start_from", origins - {"auto"}, dataset.sensors[:-1])
    _require_names("ablate.weights", settings.ablate.weights, dataset.new_sensors)
    _require_names("text.descriptions", settings.text.descriptions, classes)


def _require_names(key: str, names: Iterable[str], known_names: Collection[str]) -> None:
    for name in names:
        if name not in known_names:
            suggestion = suggest_name(name, known_names)
            raise UserError(f"{key}: {name!r} is not in this data set.{suggestion}")
