"""One driver at a time on a directory, on a disk or on S3.

The holder rewrites its lock file at each heartbeat. A file that stops changing belongs to a dead
driver, so the machines' clocks need not agree.
"""

import threading
import time
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import count
from typing import NamedTuple, Self

from cm2ray import storage
from cm2ray.errors import ResourceUnavailableError
from cm2ray.ray_job import describe_process

FILE_NAME = ".lock"
_HEARTBEAT_SECONDS = 2
HEARTBEAT_TIMEOUT_SECONDS = 10


def read_lock(uri: str) -> bytes | None:
    try:
        return storage.read_bytes(uri)
    except FileNotFoundError:
        return None


def describe_owner(content: bytes | None) -> str:
    return (content or b"").decode(errors="replace").partition("\n")[0] or "it has ended"


class LiveLock(NamedTuple):
    uri: str
    content: bytes


def find_live_lock(uris: Iterable[str]) -> LiveLock | None:
    """Wait until one of the lock files changes. If none does before the timeout, remove them."""
    lock_contents = {uri: content for uri in uris if (content := read_lock(uri)) is not None}
    deadline = time.monotonic() + HEARTBEAT_TIMEOUT_SECONDS
    while lock_contents and time.monotonic() < deadline:
        time.sleep(_HEARTBEAT_SECONDS / 4)
        for uri, previous in list(lock_contents.items()):
            if (current := read_lock(uri)) is None:
                del lock_contents[uri]
            elif current != previous:
                return LiveLock(uri, current)
    for uri in lock_contents:
        storage.remove(uri)
    return None


class Lock:
    """``directories`` are keyed by the setting that names them."""

    def __init__(self, directories: Mapping[str, str]) -> None:
        self._settings_by_uri = {
            f"{directory}/{FILE_NAME}": key for key, directory in directories.items()
        }
        self.owner = f"{describe_process()}\n{uuid.uuid4()}\n".encode()
        self._held_uris: list[str] = []
        self._released = threading.Event()
        self._heartbeat_thread = threading.Thread(target=self._send_heartbeats, daemon=True)

    def __enter__(self) -> Self:
        if live_lock := find_live_lock(self._settings_by_uri):
            raise self._build_in_use_error(*live_lock)
        try:
            for uri in self._settings_by_uri:
                try:
                    storage.create_exclusively(uri, self.owner)
                except FileExistsError:
                    raise self._build_in_use_error(uri, read_lock(uri)) from None
                self._held_uris.append(uri)
        except BaseException:
            self._remove_lock_files()
            raise
        self._heartbeat_thread.start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._released.set()
        self._heartbeat_thread.join()
        self._remove_lock_files()

    def require_ownership(self) -> None:
        """Raise ``ResourceUnavailableError`` if another driver took the lock after the timeout."""
        for uri in self._held_uris:
            if not self._is_owned(content := read_lock(uri)):
                raise self._build_in_use_error(uri, content)

    def _is_owned(self, content: bytes | None) -> bool:
        return (content or b"").startswith(self.owner)

    def _build_in_use_error(self, uri: str, content: bytes | None) -> ResourceUnavailableError:
        return ResourceUnavailableError(
            f"{self._settings_by_uri[uri]}: another run is using {storage.get_parent(uri)} "
            f"({describe_owner(content)}). Wait for it, or name another directory"
        )

    def _send_heartbeats(self) -> None:
        for heartbeat_index in count():
            if self._released.wait(_HEARTBEAT_SECONDS):
                return
            for uri in self._held_uris:
                with suppress(OSError):
                    if self._is_owned(read_lock(uri)):
                        storage.write_bytes(uri, self.owner + b"%d" % heartbeat_index)

    def _remove_lock_files(self) -> None:
        with suppress(OSError):
            for uri in self._held_uris:
                if self._is_owned(read_lock(uri)):
                    storage.remove(uri)
