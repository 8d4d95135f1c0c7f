"""Finding a manifest's uncut recordings, and choosing the length of their windows."""

import posixpath
import statistics
from collections.abc import Sequence
from functools import cached_property

from cm2ray.data.annotations.reading import read_annotations
from cm2ray.data.manifest import Manifest, Problem, UncutRecording
from cm2ray.data.rows import Clip
from cm2ray.data.timing import Clock
from cm2ray.errors import UserError
from cm2ray.signals.clip_reading import read_timeline
from cm2ray.signals.durations import read_duration
from cm2ray.signals.recordings import Recording
from cm2ray.signals.spans import UnreadableClipError

# A longer window would blur the start and the end of every event.
_WINDOW_RANGE = (0.5, 4.0)
# An unlabelled row is uncut if it lasts longer than this many windows.
_MAX_WINDOWS_IN_CLIP = 4
_PROBED_ROW_COUNT = 15


class DurationReader:
    """Reads each recording's duration once."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._seconds: dict[Recording, float | None] = {}

    def get_sensor_seconds(self, clip: Clip, sensor: str) -> float | None:
        """``None`` for an unreadable file, which the clip store reports with its cause."""
        recording = clip.sources[sensor].recording
        if recording not in self._seconds:
            try:
                self._seconds[recording] = read_duration(recording, self._manifest.kinds[sensor])
            except UnreadableClipError:
                self._seconds[recording] = None
        return self._seconds[recording]

    def get_row_seconds(self, clip: Clip) -> float | None:
        """When the row's last sensor ends, on the reference clock."""
        ends = [
            clip.clocks.get(name, Clock()).to_reference_time(seconds)
            for name in filter(clip.sources.__contains__, self._manifest.videos)
            if (seconds := self.get_sensor_seconds(clip, name))
        ]
        return max(ends, default=None)


class UncutRowFinder:
    """Errors in annotation files go to the manifest's ``problems``, and so do their warnings."""

    def __init__(self, manifest: Manifest, tier: str) -> None:
        self.durations = DurationReader(manifest)
        self._manifest = manifest
        self._tier = tier

    @cached_property
    def annotated_recordings(self) -> list[UncutRecording]:
        clips = (clip for clip in self._manifest.clips if clip.annotations_uri)
        return list(filter(None, map(self._read_recording, clips)))

    @cached_property
    def _unlabelled_clips(self) -> list[Clip]:
        clips = self._manifest.clips
        clips = [clip for clip in clips if not (clip.label or clip.annotations_uri)]
        return [clip for clip in clips if self._is_entire_recording(clip)]

    @cached_property
    def _training_recordings(self) -> list[UncutRecording]:
        return [each for each in self.annotated_recordings if each.clip.split == "train"]

    @property
    def has_training_annotations(self) -> bool:
        return any(recording.annotations for recording in self._training_recordings)

    def choose_window(self) -> float | None:
        """From train alone: the median event of the shortest class, or else the median clip."""
        durations_by_label: dict[str, list[float]] = {}
        for recording in self._training_recordings:
            for start, end, label in recording.annotations or ():
                durations_by_label.setdefault(label, []).append(end - start)
        if durations_by_label:
            shortest = min(map(statistics.median, durations_by_label.values()))
            return round(min(max(shortest, _WINDOW_RANGE[0]), _WINDOW_RANGE[1]), 1)
        if not (self._unlabelled_clips or self.annotated_recordings):
            return None
        labelled = [clip for clip in self._manifest.clips if clip.label and clip.split == "train"]
        sample = labelled[:: max(len(labelled) // _PROBED_ROW_COUNT, 1)]
        durations = list(filter(None, map(self._measure_clip, sample)))
        return round(statistics.median(durations), 2) if durations else None

    def find_unlabelled_recordings(self, window: float) -> list[UncutRecording]:
        """The rows without a label that are too long to be one action."""

        def is_long(clip: Clip) -> bool:
            return (self.durations.get_row_seconds(clip) or 0) > _MAX_WINDOWS_IN_CLIP * window

        # Thousands of short clips must not all be opened, so the largest files decide.
        if not any(map(is_long, self._select_largest(self._unlabelled_clips))):
            return []
        return [
            UncutRecording(clip, self.durations.get_row_seconds(clip) or 0, None)
            for clip in filter(is_long, self._unlabelled_clips)
        ]

    def _is_entire_recording(self, clip: Clip) -> bool:
        sources = (clip.sources[name] for name in self._manifest.videos if name in clip.sources)
        return all(source.span.end is None for source in sources)

    def _measure_clip(self, clip: Clip) -> float | None:
        span = next(iter(clip.sources.values())).span
        if span.unit == "seconds" and span.end is not None:
            return span.end - span.start
        return self.durations.get_row_seconds(clip) if self._is_entire_recording(clip) else None

    def _select_largest(self, clips: Sequence[Clip]) -> list[Clip]:
        metadata = self._manifest.file_index.get_metadata(
            source.recording.uri for clip in clips for source in clip.sources.values()
        )

        def get_size(clip: Clip) -> int:
            files = (metadata[source.recording.uri] for source in clip.sources.values())
            return sum(file.size for file in files if file)

        return sorted(clips, key=get_size)[-_PROBED_ROW_COUNT:]

    def _measure_frame_rate(self, clip: Clip) -> float | None:
        """The first sensor's, for annotations that count frames."""
        sensor = next(filter(clip.sources.__contains__, self._manifest.column_order), "")
        if not (sensor and self.durations.get_sensor_seconds(clip, sensor)):
            return None
        recording = clip.sources[sensor].recording
        if self._manifest.kinds[sensor] != "video":
            return recording.fps
        timeline = read_timeline(recording)
        return timeline.seconds and timeline.num_frames / timeline.seconds

    def _read_recording(self, clip: Clip) -> UncutRecording | None:
        problems = self._manifest.problems
        if clip.sources.keys().isdisjoint(self._manifest.videos):
            return None
        seconds = self.durations.get_row_seconds(clip)
        if not seconds:
            message = "it has annotations, but no readable recording with timestamps or a rate"
            problems.append(Problem(clip.row, message))
            return None
        names = [posixpath.basename(source.recording.uri) for source in clip.sources.values()]
        names.append(clip.clip_id)
        prefix = f"annotations: {clip.annotations_uri}"
        try:
            frame_rate = self._measure_frame_rate(clip)
            file = read_annotations(clip.annotations_uri, self._tier, seconds, names, frame_rate)
        except UserError as error:
            problems.append(Problem(clip.row, f"{prefix}: {error}"))
            return None
        problems += [Problem(clip.row, f"{prefix}: {warning}", False) for warning in file.warnings]
        return UncutRecording(clip, seconds, file.annotations)
