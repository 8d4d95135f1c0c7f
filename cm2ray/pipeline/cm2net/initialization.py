"""Whether a new sensor starts from pretrained weights or from an earlier sensor, its origin."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cm2ray.config import Settings
from cm2ray.errors import UserError
from cm2ray.pipeline.cm2net.initial_weights import BackboneResult, PretrainedBackboneStep
from cm2ray.pipeline.cm2net.inputs import NewSensorInputs
from cm2ray.pipeline.cm2net.sensors import TrainedSensor
from cm2ray.pipeline.cm2net.series_backbone import SeriesBackboneStep
from cm2ray.pipeline.context import Context
from cm2ray.pipeline.step import ComputeStep, Step, StepResults


class Initialization(NamedTuple):
    """A new sensor starts with the readout and head of ``origin``, if there is one."""

    origin: TrainedSensor | None
    backbone_step: Step[BackboneResult]


@dataclass(frozen=True, eq=False)
class OriginBackboneStep(ComputeStep[BackboneResult]):
    kind = "backbone"
    version = 1
    result_type = BackboneResult

    origin: TrainedSensor

    @property
    def title(self) -> str:
        return self.origin.context.format_title(f"starting weights (from {self.origin.sensor})")

    def get_cache_key_inputs(self) -> dict[str, object]:
        return self.origin.get_cache_key_inputs()

    def compute_result(self, results: StepResults) -> BackboneResult:
        metadata = self.origin.get_metadata(results)
        return BackboneResult(architecture=metadata.encoder.architecture, file=metadata.trunk)


def get_design(settings: Settings) -> dict[str, object]:
    """What two sensors must have in common for one to start from the other's weights."""
    return {
        "encoder.type": settings.encoder.type,
        "encoder.motion_readout": settings.encoder.motion_readout,
        "adapters": settings.encoder_adapters,
        "clip.frames": settings.clip.frames,
        "clip.size": settings.clip.size,
    }


def find_design_difference(settings: Settings, origin: TrainedSensor) -> str:
    """The first setting that keeps a sensor from starting from ``origin``, if there is one."""
    origin_design = origin.get_design()
    differences = (
        key for key, value in get_design(settings).items() if value != origin_design[key]
    )
    return next(differences, "")


def choose_initialization(
    context: Context, sensor: str, earlier: Sequence[TrainedSensor], is_distilled: bool
) -> Initialization:
    """With ``start_from=auto``, a distilled sensor starts from the first on its frozen backbone."""
    settings = context.settings
    if settings.encoder.type == "series":
        return Initialization(None, SeriesBackboneStep(context, sensor))
    start_from = settings.encoder.start_from
    for origin in earlier:
        if origin.sensor == start_from:
            return _start_from_origin(settings, sensor, origin)
    sensor_start_from = settings.sensors.get(sensor, {}).get("encoder", {}).get("start_from")
    if sensor_start_from == start_from and start_from not in (None, "auto"):
        raise UserError(
            f"sensors.{sensor}.encoder.start_from: {start_from} does not come before it. "
            "Name an earlier sensor, or reorder modalities"
        )
    step = PretrainedBackboneStep(context)
    if is_distilled and start_from == "auto" and settings.encoder.tuning == "frozen":
        for origin in earlier:
            if not find_design_difference(settings, origin) and origin.uses_backbone(step):
                return Initialization(origin, step)
    return Initialization(None, step)


def _start_from_origin(settings: Settings, sensor: str, origin: TrainedSensor) -> Initialization:
    if difference := find_design_difference(settings, origin):
        raise UserError(
            f"encoder.start_from: {sensor} and {origin.sensor} differ in {difference}. "
            "Give both the same value, or remove encoder.start_from"
        )
    if isinstance(origin.inputs, NewSensorInputs) and origin.inputs.keeps_backbone:
        return Initialization(origin, origin.inputs.backbone_step)
    return Initialization(origin, OriginBackboneStep(origin))
