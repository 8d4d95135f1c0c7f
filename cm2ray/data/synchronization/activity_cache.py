"""Activity curves in the cache, so that a rerun decodes nothing."""

import io
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from cm2ray import storage
from cm2ray.data.synchronization.activity import Activity, read_activity
from cm2ray.errors import CorruptFileError
from cm2ray.signals.checksums import read_checked, write_checked
from cm2ray.signals.fingerprints import FileIndex
from cm2ray.signals.kinds import SensorKind
from cm2ray.signals.recordings import NO_FILE, Recording, Source, identify_clips
from cm2ray.signals.spans import UnreadableClipError

ACTIVITY_DIRECTORY = "activity"

# Raise it whenever the same recording would give another curve.
_VERSION = 1


def _encode_activity(activity: Activity) -> bytes:
    content = io.BytesIO()
    np.savez(content, **activity._asdict())
    return content.getvalue()


def _decode_activity(content: bytes) -> Activity:
    with np.load(io.BytesIO(content)) as arrays:
        return Activity(arrays["values"], float(arrays["seconds"]), bool(arrays["measures_motion"]))


class ActivityCache:
    def __init__(self, cache_directory: str, file_index: FileIndex) -> None:
        self._cache_directory = cache_directory
        self._file_index = file_index

    def load_activity(self, recording: Recording, kind: SensorKind) -> Activity:
        uri = self._locate_entry(recording, kind)
        with suppress(CorruptFileError):
            return _decode_activity(read_checked(uri))
        activity = read_activity(recording, kind)
        write_checked(uri, _encode_activity(activity))
        return activity

    def _locate_entry(self, recording: Recording, kind: SensorKind) -> str:
        source = Source(recording)
        clip_ref = identify_clips([source], self._file_index.get_metadata)[source]
        if clip_ref is None:
            raise UnreadableClipError(NO_FILE)
        key = storage.compute_digest([_VERSION, kind, clip_ref.key])
        return f"{self._cache_directory}/{ACTIVITY_DIRECTORY}/{key}.bin"


@contextmanager
def open_activity_cache(
    cache_directory: str | None, file_index: FileIndex
) -> Iterator[ActivityCache]:
    """Without ``cache_directory``, a temporary one keeps a recording from being decoded twice."""
    if cache_directory is not None:
        yield ActivityCache(cache_directory, file_index)
        return
    with tempfile.TemporaryDirectory(prefix="cm2ray-") as directory:
        yield ActivityCache(directory, file_index)
