"""Content fingerprints, which identify a recording under any name, link or copy."""

import hashlib
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from cm2ray import storage
from cm2ray.records import read_record, write_record
from cm2ray.signals.recordings import get_recording_metadata, list_recording_files

# A file is sampled at its start, middle and end, so the cost does not grow with its size.
_BLOCK_BYTES = 64 * 2**10


def _read_blocks(uri: str, size: int) -> list[bytes]:
    if size <= 3 * _BLOCK_BYTES:
        return [storage.read_bytes(uri)]
    last_offset = size - _BLOCK_BYTES
    offsets = (0, last_offset // 2, last_offset)
    return [storage.read_range(uri, offset, _BLOCK_BYTES) for offset in offsets]


def _compute_fingerprint(uri: str, size: int, is_directory: bool) -> str:
    """Hash the total ``size`` and sampled blocks of a file, or of three files of a directory."""
    sizes = {uri: size}
    if is_directory:
        files = sorted(list_recording_files(uri).items(), key=lambda item: (len(item[0]), item[0]))
        sampled_files = (files[0], files[len(files) // 2], files[-1])
        sizes = {file_uri: metadata.size for file_uri, metadata in sampled_files}
    digest = hashlib.sha256(str(size).encode())
    for file_uri, file_size in sizes.items():
        for block in _read_blocks(file_uri, file_size):
            digest.update(block)
    return digest.hexdigest()[:32]


def _get_change_token(uri: str) -> str:
    """A value that changes when a local path gets other content, even with the same mtime.

    S3 needs none, because an ETag already follows the content.
    """
    if storage.is_remote(uri):
        return ""
    if os.path.isfile(uri):
        status = os.stat(uri)
        return f"{status.st_ino}:{status.st_ctime_ns}"
    return storage.compute_digest(
        {file_uri: _get_change_token(file_uri) for file_uri in list_recording_files(uri)}
    )


def _get_entry_key(uri: str, metadata: storage.FileMetadata) -> str:
    return f"{metadata.size} {metadata.version} {uri}"


class _Entry(NamedTuple):
    """``first_fingerprint`` identifies the path's first content with this size and version."""

    change_token: str
    fingerprint: str
    first_fingerprint: str


def _read_entries(uri: str) -> dict[str, _Entry]:
    try:
        return {key: _Entry(*values) for key, values in (read_record(uri) or {}).items()}
    except TypeError:
        return {}


class FileIndex:
    """The file metadata and fingerprints of recordings, each computed once.

    An index with a ``uri`` persists between runs. It then reads only the files that changed, and
    detects content that changed under the same size and mtime.
    """

    def __init__(self, uri: str | None = None) -> None:
        self._uri = uri
        self._metadata_by_uri: dict[str, storage.FileMetadata | None] = {}
        self._entries = _read_entries(uri) if uri else {}
        self._new_entries: dict[str, _Entry] = {}

    def get_fingerprints(self, uris: Iterable[str]) -> dict[str, str]:
        """A recording that is missing or not readable has its URI as its fingerprint."""
        uris = set(uris)
        self._scan_recordings(uris)
        return {uri: entry.fingerprint if (entry := self._get_entry(uri)) else uri for uri in uris}

    def get_metadata(self, uris: Iterable[str]) -> dict[str, storage.FileMetadata | None]:
        """Metadata for cache keys. Content replaced under the same metadata gets a new version."""
        uris = set(uris)
        self._scan_recordings(uris)
        metadata_by_uri = {uri: self._metadata_by_uri[uri] for uri in uris}
        for uri in uris:
            entry = self._get_entry(uri)
            metadata = metadata_by_uri[uri]
            if metadata and entry and entry.fingerprint != entry.first_fingerprint:
                metadata_by_uri[uri] = metadata._replace(
                    version=f"{metadata.version}:{entry.fingerprint}"
                )
        return metadata_by_uri

    def save(self) -> None:
        """Keep the entries that concurrent runs have added since this index was read."""
        if self._uri and self._new_entries:
            write_record(self._uri, _read_entries(self._uri) | self._new_entries)
            self._new_entries = {}

    def _get_entry(self, uri: str) -> _Entry | None:
        metadata = self._metadata_by_uri[uri]
        return self._entries.get(_get_entry_key(uri, metadata)) if metadata else None

    def _scan_recordings(self, uris: set[str]) -> None:
        new_metadata, directories = get_recording_metadata(uris - self._metadata_by_uri.keys())
        self._metadata_by_uri |= new_metadata

        def update_entry(uri: str) -> None:
            if metadata := new_metadata[uri]:
                self._update_entry(uri, metadata, uri in directories)

        remote_uris = set(filter(storage.is_remote, new_metadata))
        with ThreadPoolExecutor(storage.NUM_CONNECTIONS) as pool:
            list(pool.map(update_entry, remote_uris))
        for uri in new_metadata.keys() - remote_uris:
            update_entry(uri)

    def _update_entry(self, uri: str, metadata: storage.FileMetadata, is_directory: bool) -> None:
        previous = self._get_entry(uri)
        change_token = _get_change_token(uri)
        if previous and previous.change_token == change_token:
            return
        try:
            fingerprint = _compute_fingerprint(uri, metadata.size, is_directory)
        except PermissionError:
            # The clip store reports this file, with its row.
            return
        first_fingerprint = previous.first_fingerprint if previous else fingerprint
        key = _get_entry_key(uri, metadata)
        entry = _Entry(change_token, fingerprint, first_fingerprint)
        self._entries[key] = self._new_entries[key] = entry


def fingerprint_recordings(uris: Iterable[str]) -> dict[str, str]:
    return FileIndex().get_fingerprints(uris)
