"""Uploading a log while it grows. S3 cannot append, so only the log's last segment is sent."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from cm2ray import storage
from cm2ray.runtime.polling import poll_in_background

_INTERVAL_SECONDS = 5.0
_SEGMENT_BYTES = 128 * 2**10


class _SegmentUploader:
    """The first segment goes to ``uri``, and the next ones to ``uri.00001`` and so on."""

    def __init__(self, path: str, uri: str) -> None:
        self._path = path
        self._uri = uri
        self._segment_index = 0
        self._uploaded_size: int | None = None

    def upload_new_content(self) -> None:
        while True:
            offset = self._segment_index * _SEGMENT_BYTES
            segment = storage.read_range(self._path, offset, _SEGMENT_BYTES)
            if offset + len(segment) == self._uploaded_size:
                return
            storage.write_bytes(self._get_segment_uri(self._segment_index), segment)
            self._uploaded_size = offset + len(segment)
            if len(segment) < _SEGMENT_BYTES:
                return
            self._segment_index += 1

    def upload_complete_log(self) -> None:
        storage.copy(self._path, self._uri)
        for index in range(1, self._segment_index + 1):
            storage.remove(self._get_segment_uri(index))

    def _get_segment_uri(self, index: int) -> str:
        return f"{self._uri}.{index:05}" if index else self._uri


@contextmanager
def upload_log(path: str, uri: str) -> Iterator[None]:
    """Mirror ``path`` during the block, and leave it as one file. A failed upload stops no run."""
    uploader = _SegmentUploader(path, uri)
    try:
        with poll_in_background(uploader.upload_new_content, _INTERVAL_SECONDS, OSError):
            yield
    finally:
        with suppress(OSError):
            uploader.upload_complete_log()
