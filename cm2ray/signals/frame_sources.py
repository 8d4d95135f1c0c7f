"""A recording as one sequence of frames, whatever its files are."""

import posixpath
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import pairwise

import av
import numpy as np

from cm2ray import storage
from cm2ray.signals.file_series import order_files
from cm2ray.signals.images import (
    TiffStack,
    is_stack,
    is_tiff,
    may_be_incomplete,
    open_stack,
    read_image,
)
from cm2ray.signals.recordings import NO_FILE, Recording, is_video, list_recording_files
from cm2ray.signals.spans import Timeline, UnreadableClipError
from cm2ray.signals.video import VideoTrack

# Names give a part's start to the second, and recorders lose a moment between parts.
_MAX_PART_GAP_SECONDS = 3


@contextmanager
def _name_file_in_errors(name: str) -> Iterator[None]:
    """``name`` is empty if the recording is a single file, which the caller names."""
    try:
        yield
    except UnreadableClipError as error:
        raise UnreadableClipError(f"{name}: {error}" if name else str(error)) from None


class VideoSource:
    """The parts of a video, end to end, by file name. They can only be decoded from the start."""

    def __init__(self, tracks: dict[str, VideoTrack]) -> None:
        self.tracks = tracks

    @property
    def timeline(self) -> Timeline:
        return Timeline.concatenate([track.timeline for track in self.tracks.values()])

    @property
    def warnings(self) -> list[str]:
        return [
            f"{name}: {warning}" if name else warning
            for name, track in self.tracks.items()
            for warning in track.warnings
        ]

    def decode_frames(self) -> Iterator[av.VideoFrame | None]:
        for name, track in self.tracks.items():
            with _name_file_in_errors(name):
                yield from track.decode_frames()


class ImageSource:
    """One file for each frame. ``sizes`` has the files' sizes by URI, in order."""

    def __init__(self, sizes: dict[str, int], timeline: Timeline) -> None:
        self.timeline = timeline
        self.warnings: list[str] = []
        self._uris = list(sizes)
        self._sizes = list(sizes.values())

    def read_frame(self, index: int) -> av.VideoFrame:
        uri = self._uris[index]
        with _name_file_in_errors(posixpath.basename(uri)), storage.open_for_reading(uri) as path:
            return read_image(path)

    def find_doubtful_frames(self, indices: Sequence[int]) -> list[int]:
        """Those of ``indices`` that may be incomplete, found without decoding."""

        def is_doubtful(index: int) -> bool:
            return may_be_incomplete(self._uris[index], self._sizes[index])

        if not storage.is_remote(self._uris[0]):
            return list(filter(is_doubtful, indices))
        with ThreadPoolExecutor(storage.NUM_CONNECTIONS) as pool:
            results = list(pool.map(is_doubtful, indices))
        return [index for index, result in zip(indices, results, strict=True) if result]


class StackSource:
    """The pages of TIFF stacks, end to end, by file name."""

    def __init__(self, stacks: dict[str, TiffStack], fps: float | None) -> None:
        self._stacks = stacks
        self._pages = [(name, page) for name, stack in stacks.items() for page in range(len(stack))]
        self.timeline = Timeline.from_frame_rate(len(self._pages), fps)
        self.warnings = [
            f"{name or 'it'} is truncated (cut short) after {len(stack)} frames"
            for name, stack in stacks.items()
            if stack.is_truncated
        ]

    def read_frame(self, index: int) -> av.VideoFrame:
        name, page = self._pages[index]
        with _name_file_in_errors(f"{name} page {page + 1}".strip()):
            return self._stacks[name].read_frame(page)

    def find_doubtful_frames(self, indices: Sequence[int]) -> list[int]:
        """Only the last page of a file can be half written."""
        return [
            index
            for index in indices
            if self._pages[index][1] == len(self._stacks[self._pages[index][0]]) - 1
        ]


type FrameSource = VideoSource | ImageSource | StackSource


@contextmanager
def open_recording(recording: Recording) -> Iterator[FrameSource]:
    """Remote videos and stacks are downloaded once, and kept until the block ends."""
    with ExitStack() as resources:
        if storage.exists(recording.uri):
            yield _open_parts(recording, {"": recording.uri}, resources)
        else:
            yield _open_series(recording, resources)


def _open_series(recording: Recording, resources: ExitStack) -> FrameSource:
    files = list_recording_files(recording.uri)
    if not files:
        raise UnreadableClipError(NO_FILE)
    uris = {posixpath.basename(uri): uri for uri in files}
    if not any(map(is_video, uris)) and not is_stack(min(files)):
        names, seconds = order_files(uris, bool(recording.fps))
        timeline = Timeline.from_frame_rate(len(names), recording.fps)
        if seconds is not None:
            timeline = Timeline.from_start_times(seconds)
        return ImageSource({uris[name]: files[uris[name]].size for name in names}, timeline)
    names, seconds = order_files(uris) if len(uris) > 1 else (list(uris), None)
    return _open_parts(recording, {name: uris[name] for name in names}, resources, seconds)


def _open_parts(
    recording: Recording,
    uris: dict[str, str],
    resources: ExitStack,
    start_seconds: np.ndarray | None = None,
) -> FrameSource:
    stacks = {}
    tracks = {}
    for name, uri in uris.items():
        path = resources.enter_context(storage.open_for_reading(uri))
        with _name_file_in_errors(name):
            if is_tiff(uri):
                stacks[name] = resources.enter_context(open_stack(path))
            else:
                tracks[name] = VideoTrack(path, recording.track, recording.sensor, recording.fps)
    if stacks:
        return StackSource(stacks, recording.fps)
    if start_seconds is not None:
        _require_consecutive_parts(tracks, np.diff(start_seconds))
    return VideoSource(tracks)


def _require_consecutive_parts(tracks: dict[str, VideoTrack], intervals: Iterable[float]) -> None:
    for (name, next_name), interval in zip(pairwise(tracks), intervals, strict=True):
        duration = tracks[name].timeline.seconds
        if duration is not None and abs(interval - duration) > _MAX_PART_GAP_SECONDS:
            raise UnreadableClipError(
                f"the videos are not one recording: {name} lasts {duration:.0f} s, but by its "
                f"name {next_name} starts {interval:.0f} s after it"
            )
