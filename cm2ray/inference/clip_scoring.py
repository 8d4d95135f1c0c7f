"""Scoring many clips that lie in recordings, with one pass over each file."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any, NamedTuple

import numpy as np

from cm2ray.data.rows import Clip
from cm2ray.data.side_alignment import SideRequest
from cm2ray.errors import UserError
from cm2ray.evaluation.scores import SideSubset, SubsetScores, list_side_subsets
from cm2ray.inference.progress import ScoringProgress
from cm2ray.inference.temporary_store import TemporaryClipStore
from cm2ray.model.model import Model
from cm2ray.model.side_features import require_features
from cm2ray.signals.recordings import Source, group_by_recording
from cm2ray.signals.settings import Views
from cm2ray.signals.signal import MIN_ANOMALY_FRACTION
from cm2ray.signals.spans import UnreadableClipError
from cm2ray.signals.stored_clip import StoredClip

_CLIPS_PER_TEMPORARY_STORE = 32


class _LoadedClip(NamedTuple):
    """``indices`` are the clips that have these same inputs."""

    indices: list[int]
    views: list[Any]
    side_features: dict[str, np.ndarray]


def batch_by_recording(
    clips: Sequence[Clip], modalities: Sequence[str], batch_size: int
) -> Iterator[list[int]]:
    """The clips' indices, about ``batch_size`` at a time. A recording's clips stay together."""
    indices_by_recording: dict[object, list[int]] = {}
    for index, clip in enumerate(clips):
        recordings = (clip.sources[name].recording for name in modalities if name in clip.sources)
        indices_by_recording.setdefault(next(recordings, index), []).append(index)
    batch: list[int] = []
    for indices in indices_by_recording.values():
        batch += indices
        if len(batch) >= batch_size:
            yield batch
            batch = []
    if batch:
        yield batch


@dataclass(frozen=True)
class ClipScorer:
    """Scores ``progress.modalities`` of ``clips``. Each score is the mean over the ``views``.

    ``features``, if given, receives each sensor's features, with NaN for a clip without scores.
    """

    model: Model
    clips: Sequence[Clip]
    progress: ScoringProgress
    views: Views = Views()
    sliding_window: bool = False
    features: dict[str, np.ndarray] | None = None

    def compute_scores(self, all_side_subsets: bool = False) -> SubsetScores:
        """Each subset of sides costs a forward pass, so by default only the full one is scored."""
        branch_scores = {}
        for sensor in self.model.signals:
            if sensor not in self.progress.modalities:
                continue
            sides = [s for s in self.model.get_side_names(sensor) if s in self.progress.modalities]
            side_subsets = list_side_subsets(sides) if all_side_subsets else [tuple(sides)]
            scores = self._score_sensor(sensor, side_subsets)
            branch_scores[sensor] = dict(zip(side_subsets, scores.swapaxes(0, 1), strict=True))
        return SubsetScores(branch_scores)

    def _score_sensor(self, sensor: str, side_subsets: list[SideSubset]) -> np.ndarray:
        model = self.model
        row_shape = len(side_subsets), model.task.num_outputs
        scores = np.full((len(self.clips), *row_shape), np.nan, np.float32)
        if side_subsets[-1]:
            loaded_clips = self._read_with_sides(sensor, side_subsets[-1])
        else:
            loaded_clips = self._read_views(sensor, range(len(self.clips)))
        batch_size = max(model.batch_size // (self.views.temporal * self.views.spatial), 1)
        for batch in batched(loaded_clips, batch_size, strict=False):
            samples = [
                {sensor: model.preprocess_clip(sensor, view), **loaded.side_features}
                for loaded in batch
                for view in loaded.views
            ]
            output = model.compute_branch_output(sensor, samples, side_subsets)
            self._keep_features(sensor, batch, output.features)
            view_scores = output.get_scores(self.sliding_window)
            means = view_scores.reshape(len(batch), -1, *row_shape).mean(1)
            for loaded, mean in zip(batch, means, strict=True):
                scores[loaded.indices] = mean
                self.progress.record_success(loaded.indices, sensor)
        return scores

    def _keep_features(
        self, sensor: str, batch: Sequence[_LoadedClip], view_features: np.ndarray
    ) -> None:
        if self.features is None:
            return
        width = view_features.shape[1]
        if sensor not in self.features:
            self.features[sensor] = np.full((len(self.clips), width), np.nan, np.float32)
        for loaded, views in zip(batch, view_features.reshape(len(batch), -1, width), strict=True):
            self.features[sensor][loaded.indices] = views.mean(0)

    def _read_views(self, sensor: str, indices: Iterable[int]) -> Iterator[_LoadedClip]:
        """Yield the sources that are readable and have a signal, and record the others."""
        indices_by_source: dict[Source, list[int]] = {}
        for index in indices:
            if source := self.clips[index].sources.get(sensor):
                indices_by_source.setdefault(source, []).append(index)
        signal = self.model.signals[sensor]
        for recording, spans in group_by_recording(indices_by_source).items():
            anomalies = []
            for span, views in signal.read_clips(recording, spans, self.views):
                source_indices = indices_by_source[Source(recording, span)]
                if isinstance(views, UnreadableClipError):
                    self.progress.record_error(source_indices, sensor, views)
                    continue
                if warning := views[0].warning:
                    self.progress.record_warning(source_indices, sensor, warning)
                try:
                    self.model.validate_clip(sensor, views[0])
                except UserError as error:
                    self.progress.record_error(source_indices, sensor, error)
                    continue
                if anomaly := signal.describe_anomaly(views[0]):
                    anomalies.append((source_indices, anomaly))
                yield _LoadedClip(source_indices, views, {})
            if len(anomalies) > MIN_ANOMALY_FRACTION * len(spans):
                anomalous_indices = [index for indices, _ in anomalies for index in indices]
                self.progress.record_warning(anomalous_indices, sensor, anomalies[0][1])

    def _read_with_sides(self, sensor: str, sides: SideSubset) -> Iterator[_LoadedClip]:
        """A side's range follows from its sensor's clip, so the sensor is read first."""
        for indices in batch_by_recording(self.clips, [sensor], _CLIPS_PER_TEMPORARY_STORE):
            with tempfile.TemporaryDirectory(prefix="cm2ray-") as directory:
                store = TemporaryClipStore(directory)
                readable_indices: list[int] = []
                for loaded in self._read_views(sensor, indices):
                    store.write_views(self.clips[loaded.indices[0]].sources[sensor], loaded.views)
                    readable_indices += loaded.indices
                    self.progress.show_note(f"{len(readable_indices)} read")
                for side in sides:
                    self._store_side(store, side, sensor, readable_indices)
                for index in readable_indices:
                    views = store.read_views(self.clips[index].sources[sensor])
                    yield _LoadedClip([index], views, store.read_features(index))

    def _store_side(
        self, store: TemporaryClipStore, side: str, sensor: str, indices: list[int]
    ) -> None:
        def read_central_view(source: Source) -> StoredClip:
            return store.read_views(source, 1)[0]

        indices_by_request: dict[SideRequest, list[int]] = {}
        for index in indices:
            if side in self.clips[index].sources:
                request = SideRequest.from_clip(self.clips[index], side, sensor)
                indices_by_request.setdefault(request, []).append(index)
        extractor = self.model.side_extractors[side]
        for request, result in extractor.extract_features(indices_by_request, read_central_view):
            request_indices = indices_by_request[request]
            try:
                features = require_features(result, self.model.sides[side])
            except UnreadableClipError as error:
                self.progress.record_error(request_indices, side, error)
            else:
                store.write_features(request_indices, side, features)
                self.progress.record_success(request_indices, side, features.size > 0)
