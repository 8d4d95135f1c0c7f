"""What the steps for one split of the manifest share."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from cm2ray.config import Settings, Tree
from cm2ray.model.metadata import ModelMetadata
from cm2ray.model.weights import WeightStore
from cm2ray.networks import hub, pretrained
from cm2ray.pipeline.base import Base
from cm2ray.pipeline.clip_storing import StoreResult
from cm2ray.pipeline.dataset import Dataset
from cm2ray.pipeline.graph import Graph
from cm2ray.pipeline.step import Step
from cm2ray.pipeline.workspace import Workspace
from cm2ray.runtime.interface import Runtime
from cm2ray.signals.audio_signal import AudioSignal
from cm2ray.signals.kinds import SensorKind
from cm2ray.signals.series_signal import SeriesSignal
from cm2ray.signals.signal import Signal
from cm2ray.signals.store import ClipStore
from cm2ray.signals.video_signal import VideoSignal


def create_signal(kind: SensorKind, settings: Settings) -> Signal:
    """The signal of a new sensor. This is the only function that chooses the kind of signal."""
    if kind == "series":
        return SeriesSignal(settings.clip.frames)
    if kind == "audio":
        return AudioSignal(settings.clip.frames)
    return VideoSignal(settings.clip)


@dataclass(frozen=True)
class Context:
    """``store_steps`` has the step that stores each sensor's clips, once those are planned.

    ``epoch_fraction`` shortens every stage.
    """

    settings: Settings
    dataset: Dataset
    workspace: Workspace
    runtime: Runtime
    graph: Graph
    base: Base | None = None
    store_steps: Mapping[str, Step[StoreResult]] = field(default_factory=dict)
    title_prefix: str = ""
    epoch_fraction: float = 1

    @property
    def output_directory(self) -> str:
        """``output``, or a directory in it for each of several splits."""
        return f"{self.workspace.output}/{self.dataset.manifest.split_column}".rstrip("/")

    @property
    def weights(self) -> WeightStore:
        return WeightStore(self.workspace.weights_directory)

    @property
    def extended_model(self) -> ModelMetadata | None:
        """The base, if the new model keeps its modalities and their predictions."""
        return self.base.metadata if self.base and self.dataset.base_modalities else None

    def apply_overrides(self, changes: Tree) -> Context:
        return replace(self, settings=self.settings.apply_overrides(changes))

    def apply_sensor_settings(self, sensor: str) -> Context:
        return replace(self, settings=self.settings.get_sensor_settings(sensor))

    def extend_title_prefix(self, text: str) -> Context:
        return replace(self, title_prefix=f"{self.title_prefix}{text}: ")

    def format_title(self, description: str) -> str:
        return self.title_prefix + description

    def get_base_signal(self, sensor: str) -> Signal | None:
        model = self.extended_model
        return model.signals.get(sensor) if model else None

    def get_signal(self, sensor: str) -> Signal:
        """A base's sensor keeps its signal. A new one's has no normalization yet."""
        if signal := self.get_base_signal(sensor):
            return signal
        return create_signal(self.dataset.manifest.kinds[sensor], self.settings)

    def count_epochs(self, clip_count: int) -> int:
        """The epochs of a stage that trains on ``clip_count`` clips."""
        epochs = self.settings.epochs
        if epochs == "auto":
            epochs = self.settings.train.count_epochs(clip_count)
        return math.ceil(epochs * self.epoch_fraction)

    def get_clip_store(self, signal: Signal) -> ClipStore:
        return ClipStore(f"{self.workspace.cache}/clips", signal)

    def identify_weights(self, uri: str) -> object:
        """What a cache key holds of a located file of pretrained weights."""
        if hub.is_on_hub(uri):
            return uri
        return [uri, *self._get_file_metadata(pretrained.list_weight_files(uri))]

    def identify_config_files(self, weights_uri: str) -> object:
        """The same for the files beside the weights. On the Hub, the commit covers those."""
        if hub.is_on_hub(weights_uri):
            return []
        return self._get_file_metadata(pretrained.list_config_files(weights_uri))

    def _get_file_metadata(self, uris: list[str]) -> list[object]:
        metadata = self.workspace.file_index.get_metadata(uris)
        return [metadata[uri] for uri in uris]
