"""The cache's per-clip files and reports, each with a CRC-32 trailer."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from cm2ray import storage
from cm2ray.errors import CorruptFileError

_MAGIC = b"\xffCRC"
_TRAILER_BYTES = 8
_BLOCK_BYTES = 2**20


def _build_trailer(checksum: int) -> bytes:
    return _MAGIC + checksum.to_bytes(4)


def write_checked(uri: str, content: bytes) -> None:
    storage.write_bytes(uri, content + _build_trailer(zlib.crc32(content)))


@contextmanager
def open_checked_for_writing(uri: str) -> Iterator[str]:
    """A local path for content that is too large to hold in memory. The trailer is appended."""
    with storage.open_for_writing(uri) as path:
        yield path
        with open(path, "r+b") as file:
            checksum = 0
            while block := file.read(_BLOCK_BYTES):
                checksum = zlib.crc32(block, checksum)
            file.write(_build_trailer(checksum))


def read_large_checked(uri: str) -> bytes:
    """Like ``read_checked``, with more requests and without a second copy of the content."""
    metadata = storage.get_metadata(uri)
    if metadata is None or metadata.size <= _TRAILER_BYTES:
        raise CorruptFileError(uri)
    content = storage.read_range(uri, 0, metadata.size - _TRAILER_BYTES)
    trailer = storage.read_range(uri, len(content), _TRAILER_BYTES)
    if trailer != _build_trailer(zlib.crc32(content)):
        raise CorruptFileError(uri)
    return content


def read_checked(uri: str, has_known_length: bool = False) -> bytes:
    """The content without its trailer. Raises ``CorruptFileError`` if it is missing or changed.

    A file without a trailer is truncated, or from format 1. It is returned only to a caller that
    sets ``has_known_length``, and so can tell the two apart.
    """
    try:
        stored = storage.read_bytes(uri)
    except FileNotFoundError:
        raise CorruptFileError(uri) from None
    content, trailer = stored[:-_TRAILER_BYTES], stored[-_TRAILER_BYTES:]
    if has_known_length and not trailer.startswith(_MAGIC):
        return stored
    if trailer != _build_trailer(zlib.crc32(content)):
        raise CorruptFileError(uri)
    return content
