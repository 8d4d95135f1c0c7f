"""``cm2ray check``: decode a data set as training will, and report every problem at once."""

from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from cm2ray.data import rules
from cm2ray.data.annotation_check import RecordingExtent, check_annotations, expand_events
from cm2ray.data.manifest import Manifest, Problem
from cm2ray.data.manifest_reading import read_manifests
from cm2ray.data.rows import Clip
from cm2ray.data.sentence_lengths import find_overlong_labels
from cm2ray.data.series_inspection import (
    SampleMetadata,
    find_majority_channels,
    inspect_audio,
    inspect_series,
    inspect_uncut_audio,
    inspect_uncut_series,
)
from cm2ray.data.timing import Annotation
from cm2ray.data.video_inspection import ClipMetadata, inspect_uncut_video, inspect_video
from cm2ray.errors import UserError
from cm2ray.networks.settings import TextSettings
from cm2ray.processors import count_cores
from cm2ray.signals.kinds import SensorKind
from cm2ray.signals.preprocess import describe_bit_depth_mismatch
from cm2ray.signals.recordings import Recording, Source, group_by_recording
from cm2ray.signals.series import describe_channel_mismatch
from cm2ray.signals.spans import Span, UnreadableClipError

# Sensors' clips may differ by this fraction of the longer clip, and by a few frames at any length.
_DURATION_TOLERANCE_FRACTION = 0.2
_DURATION_TOLERANCE_SECONDS = 0.3
_GAP_LABEL = "(between annotations)"


_CLIP_INSPECTORS = {"video": inspect_video, "series": inspect_series, "audio": inspect_audio}
_UNCUT_INSPECTORS: dict[SensorKind, Callable[[Recording], ClipMetadata | SampleMetadata]] = {
    "video": inspect_uncut_video,
    "series": inspect_uncut_series,
    "audio": inspect_uncut_audio,
}

type _InspectionResults = dict[Source, ClipMetadata | SampleMetadata | UnreadableClipError]


class DecodedClip(NamedTuple):
    """One sensor in one row. A time series or audio has ``channels``, and a video has a size."""

    clip: Clip
    modality: str
    frames: int
    width: int = 0
    height: int = 0
    channels: int = 0
    seconds: float | None = None

    @classmethod
    def from_metadata(
        cls, clip: Clip, modality: str, metadata: ClipMetadata | SampleMetadata
    ) -> DecodedClip:
        decoded = cls(clip, modality, metadata.frames, seconds=metadata.seconds)
        if isinstance(metadata, SampleMetadata):
            return decoded._replace(channels=metadata.channel_count)
        return decoded._replace(width=metadata.width, height=metadata.height)

    def as_json(self) -> dict[str, Any]:
        clip = self.clip
        entry: dict[str, Any] = {"clip_id": clip.clip_id, "label": clip.label, "split": clip.split}
        entry |= {"modality": self.modality, "frames": self.frames}
        if self.channels:
            seconds = self.seconds and round(self.seconds, 6)
            return entry | {"channels": self.channels, "seconds": seconds}
        return entry | {"width": self.width, "height": self.height}


@dataclass
class CheckReport:
    """``annotations`` has each annotated row's ranges, as its file states them."""

    manifests: list[Manifest] = field(default_factory=list)
    clips: list[DecodedClip] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    annotations: dict[int, list[Annotation]] = field(default_factory=dict)

    @property
    def stops_training(self) -> bool:
        return any(problem.stops_training for problem in self.problems)

    def list_clips_and_events(self, manifest: Manifest) -> list[Clip]:
        return expand_events(manifest.clips, self.annotations)

    def as_json(self) -> dict[str, Any]:
        return {
            "clips": [decoded.as_json() for decoded in self.clips],
            "annotations": [
                {"row": row} | annotation._asdict()
                for row, annotations in self.annotations.items()
                for annotation in annotations
            ],
            "problems": [problem._asdict() for problem in self.problems],
        }


def _is_uncut(clip: Clip) -> bool:
    """An unlabelled row without a range may be a pair of recordings of any length."""
    has_range = any(
        source.span != Span() and name not in clip.clocks for name, source in clip.sources.items()
    )
    has_end = any(source.span.end is not None for source in clip.sources.values())
    return bool(clip.annotations_uri) or not (clip.label or has_range or has_end)


def _find_uncut_sources(clips: list[Clip]) -> set[Source]:
    """A source that is also a labelled clip keeps a clip's limits."""
    sources = {source for clip in clips for source in clip.sources.values()}
    return sources - {
        source for clip in clips if not _is_uncut(clip) for source in clip.sources.values()
    }


def _inspect_recording(
    recording: Recording, spans: set[Span], kind: SensorKind, uncut_sources: set[Source]
) -> _InspectionResults:
    results: _InspectionResults = {}
    uncut_spans = {span for span in spans if Source(recording, span) in uncut_sources}
    if clip_spans := spans - uncut_spans:
        for span, result in _CLIP_INSPECTORS[kind](recording, clip_spans):
            results[Source(recording, span)] = result
    for span in uncut_spans:
        try:
            results[Source(recording, span)] = _UNCUT_INSPECTORS[kind](recording)
        except UnreadableClipError as error:
            results[Source(recording, span)] = error
    return results


def _inspect_manifests(
    manifests: list[Manifest], uncut_sources: set[Source], on_progress: Callable[[int, int], None]
) -> _InspectionResults:
    recordings = group_by_recording(
        source for manifest in manifests for source in manifest.iterate_sources()
    )
    kinds = [manifests[0].kinds[recording.sensor] for recording in recordings]
    inspect = partial(_inspect_recording, uncut_sources=uncut_sources)
    results: _InspectionResults = {}
    with ThreadPoolExecutor(min(count_cores(), 16)) as pool:
        inspections = pool.map(inspect, recordings, recordings.values(), kinds)
        for completed_count, recording_results in enumerate(inspections, 1):
            results |= recording_results
            on_progress(completed_count, len(recordings))
    return results


def _get_extents(clip: Clip, results: _InspectionResults) -> dict[str, RecordingExtent]:
    return {
        name: RecordingExtent(metadata.frames, metadata.seconds)
        for name, source in clip.sources.items()
        if isinstance(metadata := results.get(source), ClipMetadata | SampleMetadata)
    }


def _warn_of_insufficient_data(manifest: Manifest, labelled_clips: list[Clip]) -> list[Problem]:
    """These are warnings, because a manifest for evaluation needs no training clips."""
    # The time between annotations is one more class.
    gaps = [replace(clip, label=_GAP_LABEL) for clip in manifest.clips if clip.annotations_uri]
    clips = labelled_clips + gaps
    clips_by_sensor = {
        name: [clip for clip in clips if name in clip.sources] for name in manifest.modalities
    }
    problems = rules.find_insufficient_data(clips, clips_by_sensor)
    return [problem._replace(stops_training=False) for problem in problems]


def _read_checked_manifests(path: str, only_video: bool) -> list[Manifest]:
    manifests = read_manifests(path)
    kinds = manifests[0].kinds
    videos = [name for name, kind in kinds.items() if kind == "video"]
    if only_video and 0 < len(videos) < len(kinds):
        return read_manifests(path, videos)
    return manifests


def check_manifest(
    path: str,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
    text: TextSettings | None = None,
    only_video: bool = False,
    tier: str = "",
) -> CheckReport:
    """``text`` is given for a method that encodes each label as a sentence.

    ``only_video`` is for CM3T, whose other columns are side modalities and not sensors. ``tier``
    selects among those of an annotation file.
    """
    try:
        manifests = _read_checked_manifests(path, only_video)
    except UserError as error:
        return CheckReport(problems=[Problem(None, str(error))])
    clips_by_row = {clip.row: clip for manifest in reversed(manifests) for clip in manifest.clips}
    clips = [clips_by_row[row] for row in sorted(clips_by_row)]
    uncut_sources = set() if only_video else _find_uncut_sources(clips)
    results = _inspect_manifests(manifests, uncut_sources, on_progress)
    problems = []
    annotations = {}
    for clip in clips:
        if clip.annotations_uri:
            checked = check_annotations(clip, tier, _get_extents(clip, results))
            annotations[clip.row] = checked.stated
            problems += checked.problems
    for manifest in manifests:
        labelled_clips = expand_events(manifest.clips, annotations)
        problems += rules.find_problems_with_events(manifest, labelled_clips)
        if text:
            problems += find_overlong_labels(labelled_clips, text)
        problems += _warn_of_insufficient_data(manifest, labelled_clips)
    decoded_clips = [
        DecodedClip.from_metadata(clip, name, metadata)
        for clip in clips
        for name, source in clip.sources.items()
        if isinstance(metadata := results.get(source), ClipMetadata | SampleMetadata)
    ]
    problems += _find_channel_problems(clips, results)
    problems += _find_decoding_problems(clips, results)
    unique_problems = sorted(dict.fromkeys(problems), key=lambda problem: problem.row or 0)
    return CheckReport(manifests, decoded_clips, unique_problems, annotations)


def _find_channel_problems(clips: list[Clip], results: _InspectionResults) -> Iterator[Problem]:
    for name in dict.fromkeys(name for clip in clips for name in clip.sources):
        entries = [
            (clip, metadata.channels)
            for clip in clips
            if name in clip.sources
            and isinstance(metadata := results.get(clip.sources[name]), SampleMetadata)
        ]
        if not entries:
            continue
        expected = find_majority_channels([channels for _, channels in entries])
        for clip, channels in entries:
            if mismatch := describe_channel_mismatch(channels, expected):
                yield rules.build_unreadable_problem(clip, name, mismatch)


def _find_decoding_problems(clips: list[Clip], results: _InspectionResults) -> Iterator[Problem]:
    bit_depth_counts = Counter(
        (name, metadata.is_16_bit)
        for clip in clips
        for name, source in clip.sources.items()
        if isinstance(metadata := results.get(source), ClipMetadata)
    )
    for clip in clips:
        durations = {}
        for name, source in clip.sources.items():
            result = results.get(source)
            if result is None:
                continue
            if isinstance(result, UnreadableClipError):
                yield rules.build_unreadable_problem(clip, name, result)
                continue
            is_mostly_16_bit = bit_depth_counts[name, True] > bit_depth_counts[name, False]
            if isinstance(result, ClipMetadata) and result.is_16_bit != is_mostly_16_bit:
                reason = describe_bit_depth_mismatch(name, result.is_16_bit)
                yield rules.build_unreadable_problem(clip, name, reason)
            if result.warning:
                yield rules.build_recording_warning(clip, name, result.warning)
            if result.seconds:
                durations[name] = result.seconds
        longest = max(durations.values(), default=0)
        shortest = min(durations.values(), default=0)
        if longest - shortest > max(
            _DURATION_TOLERANCE_FRACTION * longest, _DURATION_TOLERANCE_SECONDS
        ):
            listing = ", ".join(f"{name} {seconds:.2f} s" for name, seconds in durations.items())
            message = f"the sensors' durations disagree: {listing}"
            yield Problem(clip.row, message, stops_training=False)
