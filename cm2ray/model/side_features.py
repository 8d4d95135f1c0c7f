"""From a side modality's files to its features, the same way in training and in prediction."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from cm2ray import storage
from cm2ray.data.side_alignment import SideRange, SideRequest
from cm2ray.data.side_arrays import SideArray, open_side_array
from cm2ray.data.side_flow import compute_flow_images
from cm2ray.data.side_tables import read_table_ranges
from cm2ray.installation import require_full_package
from cm2ray.model.metadata import ExtractorSpec, SideMetadata
from cm2ray.signals import audio
from cm2ray.signals.audio_spans import AudioResult
from cm2ray.signals.kinds import is_table
from cm2ray.signals.liveness import NoSignalError, is_silent
from cm2ray.signals.recordings import Recording, Source, has_video_files
from cm2ray.signals.series import Channel
from cm2ray.signals.settings import Views
from cm2ray.signals.signal import Signal
from cm2ray.signals.spans import Span, UnreadableClipError
from cm2ray.signals.stored_clip import StoredClip
from cm2ray.signals.transcripts import Transcript, read_transcript

# ``(steps, features)``, or ``ABSENT`` where a clip has no audio track or no speech.
FeaturesOrError = np.ndarray | UnreadableClipError
ABSENT = np.zeros((0, 0), np.float32)

# The square of a larger value overflows float32, which would turn the scores into NaN.
_MAX_FEATURE = 1e19

_RangeFeatures = Iterator[tuple[SideRange, FeaturesOrError]]


def build_width_error(width: int, expected_width: int) -> UnreadableClipError:
    return UnreadableClipError(
        f"it has {width} features a step, where {expected_width} are expected"
    )


def require_features(features: FeaturesOrError, side: SideMetadata) -> np.ndarray:
    """Return ``features`` if they fit ``side``, and raise otherwise."""
    if isinstance(features, UnreadableClipError):
        raise features.with_traceback(None)
    if features.size and features.shape[1] != side.spec.width:
        raise build_width_error(features.shape[1], side.spec.width)
    return features


def _catch_error[*Arguments](
    extract: Callable[[*Arguments], np.ndarray], *arguments: *Arguments
) -> FeaturesOrError:
    try:
        return extract(*arguments)
    except UnreadableClipError as error:
        return error


class SideExtractor:
    """Extracts one side's features for the clips of ``video_signal``."""

    def __init__(
        self,
        spec: ExtractorSpec,
        video_signal: Signal,
        weights_directory: str,
        device: str,
    ) -> None:
        self._spec = spec
        self._video_signal = video_signal
        self._weights_directory = weights_directory
        self._device = device

    @cached_property
    def _network(self) -> Callable[[Any], np.ndarray]:
        require_full_package(f"The network for {self._spec.kind}")
        from cm2ray.model.side_networks import SideNetwork

        return SideNetwork(self._spec, self._weights_directory, self._device)

    def extract_features(
        self, requests: Iterable[SideRequest], get_video_clip: Callable[[Source], StoredClip]
    ) -> Iterator[tuple[SideRequest, FeaturesOrError]]:
        """Yield each request once, in no order. Each file is read once for each speaker."""
        kind = self._spec.kind
        pending: dict[Recording, dict[SideRange, list[SideRequest]]] = {}
        for request in requests:
            if (
                kind == "audio"
                and request.is_in_video
                and not has_video_files(request.source.recording.uri)
            ):
                yield request, ABSENT
                continue
            try:
                video_clip = get_video_clip(request.video)
                recording, side_range = request.locate_range(kind, video_clip)
            except UnreadableClipError as error:
                yield request, error
                continue
            if kind == "flow" and Source(recording, side_range.span) == request.video:
                yield request, _catch_error(self.extract_flow, video_clip)
            else:
                pending.setdefault(recording, {}).setdefault(side_range, []).append(request)
        for recording, requests_by_range in pending.items():
            try:
                for side_range, features in self._read_file(recording, list(requests_by_range)):
                    for request in requests_by_range.pop(side_range):
                        yield request, features
            except UnreadableClipError as error:
                for remaining_requests in requests_by_range.values():
                    yield from ((request, error) for request in remaining_requests)

    def extract_flow(self, clip: StoredClip) -> np.ndarray:
        _, size, _, _ = self._video_signal.input_shape
        return self._resample(self._network(compute_flow_images(clip, size, self._spec.flow)))

    def extract_array(self, array: SideArray, side_range: SideRange) -> np.ndarray:
        return self._extract_values(array.read_range(side_range))

    def _extract_values(self, values: np.ndarray | UnreadableClipError) -> np.ndarray:
        if isinstance(values, UnreadableClipError):
            raise values.with_traceback(None)
        if not values.any():
            raise NoSignalError("all its values are 0")
        return self._resample(values)

    def _extract_audio(self, samples: AudioResult) -> np.ndarray:
        if samples is None:
            return ABSENT
        if isinstance(samples, UnreadableClipError):
            raise samples.with_traceback(None)
        if not np.isfinite(samples).all():
            raise UnreadableClipError("its audio holds NaN or infinity")
        if is_silent(samples):
            raise NoSignalError("its audio is silent")
        return self._resample(self._network(samples))

    def _extract_text(self, transcript: Transcript, span: Span) -> np.ndarray:
        sentences, weights = transcript.select_sentences(span, self._spec.steps)
        if not sentences:
            return ABSENT
        return weights @ self._network(sentences)

    def _resample(self, rows: np.ndarray) -> np.ndarray:
        """Average or repeat ``rows`` to ``steps`` vectors."""
        bounds = np.arange(self._spec.steps + 1) * len(rows) / self._spec.steps
        parts = (rows[math.floor(start) : math.ceil(end)] for start, end in pairwise(bounds))
        features = np.array([part.mean(0, np.float64) for part in parts], np.float32)
        if not np.abs(features).max() <= _MAX_FEATURE:
            raise UnreadableClipError(
                f"its features are NaN or above the limit of {_MAX_FEATURE:g}"
            )
        return features

    def _read_file(self, recording: Recording, ranges: list[SideRange]) -> _RangeFeatures:
        kind = self._spec.kind
        spans = {side_range.span for side_range in ranges}
        if kind != "array" and recording.uri.lower().endswith(".npy"):
            raise UnreadableClipError(
                f"this side's kind is {kind}. For arrays, set sides.NAME.kind=array"
            )
        if kind == "flow":
            return self._read_flow(recording, spans)
        if kind == "audio":
            return self._read_audio(recording, spans)
        if not storage.exists(recording.uri):
            raise UnreadableClipError("there is no such file")
        if kind == "text":
            return self._read_text(recording, ranges)
        if is_table(recording.uri):
            return self._read_table(recording, ranges)
        return self._read_array(recording, ranges)

    def _read_flow(self, recording: Recording, spans: set[Span]) -> _RangeFeatures:
        for span, clips in self._video_signal.read_clips(recording, spans, Views()):
            if isinstance(clips, UnreadableClipError):
                yield SideRange(span), clips
            else:
                yield SideRange(span), _catch_error(self.extract_flow, clips[0])

    def _read_audio(self, recording: Recording, spans: set[Span]) -> _RangeFeatures:
        for span, samples in audio.read_audio(recording, spans):
            yield SideRange(span), _catch_error(self._extract_audio, samples)

    def _read_text(self, recording: Recording, ranges: list[SideRange]) -> _RangeFeatures:
        speakers = {side_range.speaker for side_range in ranges}
        transcripts = {speaker: read_transcript(recording.uri, speaker) for speaker in speakers}
        for side_range in ranges:
            yield side_range, self._extract_text(transcripts[side_range.speaker], side_range.span)

    def _read_table(self, recording: Recording, ranges: list[SideRange]) -> _RangeFeatures:
        channels = [Channel(*fields) for fields in self._spec.description.get("channels", ())]
        for side_range, values in read_table_ranges(recording, ranges, channels):
            yield side_range, _catch_error(self._extract_values, values)

    def _read_array(self, recording: Recording, ranges: list[SideRange]) -> _RangeFeatures:
        with storage.open_for_reading(recording.uri) as path:
            array = SideArray(open_side_array(path), recording.fps)
            for side_range in ranges:
                yield side_range, _catch_error(self.extract_array, array, side_range)
