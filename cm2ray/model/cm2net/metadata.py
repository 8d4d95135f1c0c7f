"""What ``model.json`` holds for CM²-Net."""

import operator
from typing import ClassVar, Literal

from pydantic import Field, model_validator

from cm2ray.data.task import Task
from cm2ray.errors import require
from cm2ray.model.metadata import ModelMetadata, SavedClipFormat
from cm2ray.model.weight_files import FrozenRecord, WeightFile
from cm2ray.networks.settings import EncoderSpec
from cm2ray.signals.audio_signal import AudioSignal
from cm2ray.signals.preprocess import ValueRange
from cm2ray.signals.series_signal import SeriesSignal
from cm2ray.signals.signal import Signal
from cm2ray.signals.video_signal import VideoSignal


class SensorMetadata(FrozenRecord):
    """``trunk`` is the backbone's file, which other sensors may use too.

    ``head`` has the readouts, the projection and any adapters. A camera has ``clip`` and
    ``value_range``, and any other sensor has ``series``.

    ``statistics`` describe the training clips' features. ``update`` adds a ``correction`` of the
    scores, and lists in ``unseen_classes`` those that it added without clips of this sensor.
    """

    name: str
    clip: SavedClipFormat | None = None
    value_range: ValueRange | None = None
    series: SeriesSignal | AudioSignal | None = Field(default=None, exclude_if=operator.not_)
    encoder: EncoderSpec
    trunk: WeightFile
    head: WeightFile
    statistics: WeightFile | None = Field(default=None, exclude_if=operator.not_)
    correction: WeightFile | None = Field(default=None, exclude_if=operator.not_)
    unseen_classes: list[str] = Field(default=[], exclude_if=operator.not_)

    @model_validator(mode="after")
    def _check_signal(self) -> SensorMetadata:
        has_series = self.series is not None and self.series.profile is not None
        require(has_series != (self.clip is not None), "needs either clip or series")
        return self

    @property
    def files(self) -> list[WeightFile]:
        return list(filter(None, [self.trunk, self.head, self.statistics, self.correction]))

    @property
    def signal(self) -> Signal:
        if self.series:
            return self.series
        assert self.clip
        return VideoSignal(self.clip, self.value_range)


class CM2NetMetadata(ModelMetadata):
    # A softmax over cosines is nearly flat at a temperature of 1.
    default_temperature: ClassVar[float] = 0.1
    encodes_label_text: ClassVar[bool] = True

    method: Literal["cm2net"] = "cm2net"
    task_kind: Literal["single_label"] = Field(default="single_label", alias="task")
    classes: list[str]
    label_embeddings: WeightFile
    sensors: list[SensorMetadata]

    @property
    def task(self) -> Task:
        return Task.from_classes(self.classes)

    @property
    def signals(self) -> dict[str, Signal]:
        return {sensor.name: sensor.signal for sensor in self.sensors}

    @property
    def network_files(self) -> set[WeightFile]:
        sensor_files = (file for sensor in self.sensors for file in sensor.files)
        return {self.label_embeddings, *sensor_files}

    @property
    def per_frame_sensors(self) -> list[str]:
        return [sensor.name for sensor in self.sensors if sensor.encoder.encodes_frames_separately]

    def get_sensor(self, name: str) -> SensorMetadata:
        return next(sensor for sensor in self.sensors if sensor.name == name)
