"""Recordings and the clips inside them: their names, their files and their identities.

A recording is a file, or the files in a directory or of a pattern: frames, or parts of one video.
"""

import fnmatch
import hashlib
import posixpath
import re
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from cm2ray import storage
from cm2ray.signals.images import IMAGE_SUFFIXES, is_stack, is_tiff
from cm2ray.signals.spans import Span

VIDEO_SUFFIXES = (
    *(".mp4", ".mkv", ".avi", ".mov", ".webm", ".m4v", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts"),
    *(".wmv", ".flv", ".ogv", ".3gp", ".mxf", ".nut", ".y4m", ".gif"),
    *(".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg", ".m2v", ".ivf"),
)
NO_FILE = "there is no such file, or directory of frames"

MetadataGetter = Callable[[Iterable[str]], dict[str, storage.FileMetadata | None]]

_WILDCARD = re.compile(r"[*?]")


class Recording(NamedTuple):
    """``fps`` is the frame rate of frames that have no timestamps.

    In a file with several video tracks, ``track`` selects one. Without it, ``sensor``'s name does.
    """

    uri: str
    fps: float | None = None
    track: str = ""
    sensor: str = ""

    @classmethod
    def from_location(cls, location: str, fps: float | None = None, sensor: str = "") -> Recording:
        """``location`` is a resolved URI, which may end in ``#TRACK`` after a video's suffix."""
        uri, track = split_track(location)
        return cls(uri, fps, track, sensor)

    @property
    def location(self) -> str:
        return f"{self.uri}#{self.track}" if self.track else self.uri


class Source(NamedTuple):
    """One sensor's part of a clip."""

    recording: Recording
    span: Span = Span()


class ClipRef(NamedTuple):
    """``seed`` survives copying the data elsewhere. ``key`` names a clip's content in storage."""

    seed: int
    key: str


def is_hidden(name: str) -> bool:
    """Whether ``name`` is a hidden file, as file managers and archivers create."""
    return any(part.startswith(".") or part == "__MACOSX" for part in name.split("/"))


def is_video(name: str) -> bool:
    return name.lower().endswith(VIDEO_SUFFIXES)


def select_video_files(directory: str, names: Iterable[str]) -> list[str]:
    """Those of the relative ``names`` that are videos or TIFF stacks.

    A directory's first TIFF file decides whether all of its TIFF files are stacks.
    """
    has_stacks: dict[str, bool] = {}
    selected = []
    for name in sorted(names):
        parent = posixpath.dirname(name)
        if is_tiff(name) and parent not in has_stacks:
            has_stacks[parent] = is_stack(f"{directory}/{name}")
        if is_video(name) or (is_tiff(name) and has_stacks[parent]):
            selected.append(name)
    return selected


def split_track(location: str) -> tuple[str, str]:
    """``a.mkv#2`` is a track of ``a.mkv``. Any other ``#`` is a part of a name."""
    uri, separator, track = location.rpartition("#")
    if separator and is_video(uri) and "/" not in track and not is_video(track):
        return uri, track
    return location, ""


def list_recording_files(uri: str) -> dict[str, storage.FileMetadata]:
    """By URI, the images or the videos in the directory ``uri``, or those that it matches.

    A pattern has ``*`` or ``?`` in its last component, and ignores letter case after the first.
    """
    directory = uri
    files = dict(storage.list_files(directory, recursive=False))
    pattern = posixpath.basename(uri)
    if not files and (wildcard := _WILDCARD.search(pattern)):
        directory = storage.get_parent(uri)
        expression = re.compile(fnmatch.translate(pattern.replace("[", "[[]")), re.IGNORECASE)
        candidates = storage.list_files(directory, False, pattern[: wildcard.start()])
        files = {name: metadata for name, metadata in candidates if expression.match(name)}
    names = [name for name in files if not is_hidden(name)]
    images = [name for name in names if name.lower().endswith(IMAGE_SUFFIXES)]
    videos = list(filter(is_video, names))
    # Videos may each have a thumbnail, and frames may have a preview video.
    selected = images if len(images) > len(videos) else videos
    return {f"{directory}/{name}": files[name] for name in selected}


def has_video_files(uri: str) -> bool:
    """False for a recording of images or of TIFF stacks, which has no audio."""
    if storage.exists(uri):
        return not is_tiff(uri)
    return any(map(is_video, list_recording_files(uri)))


def _get_directory_metadata(directory: str) -> storage.FileMetadata | None:
    files = list_recording_files(directory)
    size = sum(metadata.size for metadata in files.values())
    return storage.FileMetadata(size, storage.compute_digest(files)) if files else None


def get_recording_metadata(
    uris: Iterable[str],
) -> tuple[dict[str, storage.FileMetadata | None], set[str]]:
    """Each recording's metadata, or ``None`` if it is missing, and the URIs that are not files."""
    metadata_by_uri = storage.get_all_metadata(uris)
    directories = {uri for uri, metadata in metadata_by_uri.items() if metadata is None}
    remote = [uri for uri in directories if storage.is_remote(uri)]
    with ThreadPoolExecutor(storage.NUM_CONNECTIONS) as pool:
        metadata_by_uri.update(zip(remote, pool.map(_get_directory_metadata, remote), strict=True))
    metadata_by_uri.update(
        (uri, _get_directory_metadata(uri)) for uri in directories.difference(remote)
    )
    return metadata_by_uri, directories


def identify_clips(
    sources: Iterable[Source], get_metadata: MetadataGetter | None = None
) -> dict[Source, ClipRef | None]:
    """Name each source by its file's identity and its range; ``None`` if the file is missing."""
    sources = set(sources)
    uris = {source.recording.uri for source in sources}
    metadata_by_uri = get_metadata(uris) if get_metadata else get_recording_metadata(uris)[0]

    def build_ref(source: Source) -> ClipRef | None:
        (uri, fps, track, sensor), span = source
        if (metadata := metadata_by_uri[uri]) is None:
            return None
        portable_identity = repr((posixpath.basename(uri), metadata.size, fps, *span)).encode()
        stored_identity = repr((uri, metadata.version, track, sensor)).encode()
        key = hashlib.sha256(portable_identity + stored_identity).hexdigest()[:32]
        return ClipRef(zlib.crc32(portable_identity), key)

    return {source: build_ref(source) for source in sources}


def group_by_recording(sources: Iterable[Source]) -> dict[Recording, set[Span]]:
    grouped: dict[Recording, set[Span]] = {}
    for recording, span in sources:
        grouped.setdefault(recording, set()).add(span)
    return grouped
