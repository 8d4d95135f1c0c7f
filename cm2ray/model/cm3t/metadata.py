"""What ``model.json`` holds for CM3T."""

from typing import Any, ClassVar, Literal

from pydantic import SerializerFunctionWrapHandler, field_serializer

from cm2ray.data.task import Task
from cm2ray.model.metadata import ModelMetadata, SavedClipFormat, SideMetadata
from cm2ray.model.weight_files import FrozenRecord, WeightFile
from cm2ray.networks.plugin_settings import AdaptedSpec
from cm2ray.signals.preprocess import ValueRange
from cm2ray.signals.signal import Signal
from cm2ray.signals.video_signal import VideoSignal


class AdaptedNetworkMetadata(FrozenRecord):
    """``trunk`` is the Swin's file. ``plugins`` has the video's adapters, prefixes and head."""

    spec: AdaptedSpec
    trunk: WeightFile
    plugins: WeightFile
    sides: list[SideMetadata]

    @field_serializer("spec", mode="wrap")
    def _serialize_spec(
        self, spec: AdaptedSpec, serialize: SerializerFunctionWrapHandler
    ) -> dict[str, Any]:
        """Without a motion head, the content is what earlier releases wrote and can read."""
        content = serialize(spec)
        if spec.motion_head is None:
            del content["motion_head"]
        return content


class CM3TMetadata(ModelMetadata):
    default_temperature: ClassVar[float] = 1.0

    method: Literal["cm3t"] = "cm3t"
    task: Task
    video: str
    clip: SavedClipFormat
    value_range: ValueRange | None
    network: AdaptedNetworkMetadata

    @property
    def signals(self) -> dict[str, Signal]:
        return {self.video: VideoSignal(self.clip, self.value_range)}

    @property
    def sides(self) -> dict[str, SideMetadata]:
        return {side.name: side for side in self.network.sides}

    @property
    def network_files(self) -> set[WeightFile]:
        files = {self.network.trunk, self.network.plugins}
        for side in self.network.sides:
            files.add(side.plugins)
            if side.extractor.weights:
                files.add(side.extractor.weights)
        return files
