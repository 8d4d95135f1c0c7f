"""What ``model.json`` holds for every method. Nothing here imports torch."""

import operator
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, SerializerFunctionWrapHandler, WrapSerializer

from cm2ray.data.manifest import Manifest
from cm2ray.data.settings import AnnotationSettings, SideKind
from cm2ray.data.task import Task
from cm2ray.data.windows import cut_windows
from cm2ray.evaluation.calibration import Calibration
from cm2ray.evaluation.event_calibration import EventCalibration
from cm2ray.evaluation.event_decoding import EventModel
from cm2ray.evaluation.segments import WindowSettings
from cm2ray.model.weight_files import FrozenRecord, WeightFile
from cm2ray.networks.plugin_settings import SideSpec
from cm2ray.signals.kinds import SensorKind
from cm2ray.signals.settings import ClipFormat
from cm2ray.signals.signal import IdleState, Signal

FORMAT_VERSION = 2


# A saved clip format omits these values, so a model of format 1 encodes unchanged.
_IMPLIED_CLIP_FIELDS = {"margin": True, "jpeg": True}


def _add_implied_fields(clip: object) -> object:
    return _IMPLIED_CLIP_FIELDS | clip if isinstance(clip, dict) else clip


def _omit_implied_fields(clip: ClipFormat, serialize: SerializerFunctionWrapHandler) -> Any:
    fields = serialize(clip).items()
    return {
        name: value for name, value in fields if (name, value) not in _IMPLIED_CLIP_FIELDS.items()
    }


SavedClipFormat = Annotated[
    ClipFormat, BeforeValidator(_add_implied_fields), WrapSerializer(_omit_implied_fields)
]


class ExtractorSpec(FrozenRecord):
    """How a side modality's files become ``steps`` vectors. Arrays need no network."""

    kind: SideKind
    steps: int
    flow: Literal["dis", "tvl1"]
    description: dict[str, Any] = Field(default={})
    weights: WeightFile | None = None


class SideMetadata(FrozenRecord):
    """A side modality, which adds to a sensor's prediction and cannot predict alone.

    ``from_video`` says that training took it from the video's file, with no column of its own.
    ``by_speaker`` says that training kept one speaker's part of the transcript.
    """

    name: str
    extractor: ExtractorSpec
    from_video: bool
    by_speaker: bool
    spec: SideSpec
    plugins: WeightFile


class ModelMetadata(FrozenRecord, ABC):
    """``temperatures`` has an entry for each calibrated subset of modalities, such as ``rgb+ir``.

    Those temperatures are for clips. Timelines and streams use the calibration in ``windows``.
    Format 2 adds ``training_records``, ``idle_states``, ``events`` and ``metrics``. They are
    omitted when empty, so a model of format 1 keeps its fingerprint.
    """

    # The temperature of a subset that val did not have.
    default_temperature: ClassVar[float]
    # Whether a text encoder reads the labels, for which case and spacing make no difference.
    encodes_label_text: ClassVar[bool] = False

    format_version: int = FORMAT_VERSION
    clip_seconds: float | None
    temperatures: dict[str, float]
    windows: Calibration
    lineage: list[dict[str, Any]]
    training_records: list[WeightFile] = Field(default=[], exclude_if=operator.not_)
    idle_states: dict[str, list[IdleState]] = Field(default={}, exclude_if=operator.not_)
    events: EventCalibration = Field(
        default=EventCalibration(), exclude_if=EventCalibration().__eq__
    )
    metrics: dict[str, Any] = Field(default={}, exclude_if=operator.not_)

    if TYPE_CHECKING:
        # A subclass provides each of these as a field or as a property.
        @property
        def method(self) -> str: ...

        @property
        def task(self) -> Task: ...

    @property
    @abstractmethod
    def signals(self) -> dict[str, Signal]:
        """The sensors in learning order. Each can predict without the others."""

    @property
    @abstractmethod
    def network_files(self) -> set[WeightFile]: ...

    @property
    def sides(self) -> dict[str, SideMetadata]:
        """The side modalities, which all belong to the first sensor."""
        return {}

    @property
    def per_frame_sensors(self) -> list[str]:
        """The cameras whose branch is a ``FrameBranch``."""
        return []

    @property
    def kinds(self) -> dict[str, SensorKind]:
        return {name: signal.kind for name, signal in self.signals.items()}

    @property
    def modalities(self) -> list[str]:
        return [*self.signals, *self.sides]

    @property
    def files(self) -> set[WeightFile]:
        return {*self.network_files, *self.training_records}

    @property
    def has_complete_history(self) -> bool:
        """Whether each run in ``lineage`` left a training record."""
        return len(self.training_records) == len(self.lineage)

    def get_window_lengths(self, settings: WindowSettings) -> tuple[float, float]:
        return settings.get_lengths(self.clip_seconds, self.events.step)

    def build_event_model(self, subset: str, window: float, step: float) -> EventModel:
        temperature = self.windows.temperatures.get(subset, self.default_temperature)
        return self.events.build_model(self.task.classes[0], subset, temperature, window, step)

    def cut_windows(self, manifest: Manifest, settings: AnnotationSettings) -> Manifest:
        """``windows.cut_windows``, with this model's values for what ``settings`` leave open."""
        window = settings.window or self.clip_seconds
        step = settings.step
        if window:
            window, step = self.get_window_lengths(WindowSettings(window, step))
        settings = replace(
            settings, gaps=settings.gaps or self.events.gaps, window=window, step=step
        )
        return cut_windows(manifest, settings, self.task.classes[0])

    def get_sides(self, sensor: str) -> dict[str, SideMetadata]:
        return self.sides if sensor == self.modalities[0] else {}
