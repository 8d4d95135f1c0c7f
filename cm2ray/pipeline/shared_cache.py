"""How concurrent runs share a cache: a lease for each run, and a lock for each step in progress.

A run's lease is a ``Lock`` on its own directory under ``runs/``. A step's lock names that lease and
has no heartbeat of its own, so it is valid for as long as its run is alive.
"""

import socket
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from cm2ray import storage
from cm2ray.pipeline import lock
from cm2ray.records import write_record

RUNS_DIRECTORY = "runs"
LOCKS_DIRECTORY = "locks"
USAGE_FILE = "usage.json"
POLL_SECONDS = 1.0

# This is longer than the output's timeout, because a busy run must not lose a step to a waiter.
_LEASE_TIMEOUT_SECONDS = 30.0


def get_lease_directory(cache: str, output: str) -> str:
    """Runs on different hosts may have the same local output path."""
    host = "" if storage.is_remote(output) else socket.gethostname()
    return f"{cache}/{RUNS_DIRECTORY}/{storage.compute_digest([host, output])}"


class _HeartbeatMonitor:
    """Counts only the time between close observations, so a storage outage expires no lease."""

    def __init__(self) -> None:
        self._content: bytes | None = None
        self._observation_time = 0.0
        self._unchanged_seconds = 0.0

    def is_expired(self, content: bytes) -> bool:
        now = time.monotonic()
        self._unchanged_seconds += min(now - self._observation_time, 3 * POLL_SECONDS)
        if content != self._content:
            self._unchanged_seconds = 0
        self._content = content
        self._observation_time = now
        return self._unchanged_seconds >= _LEASE_TIMEOUT_SECONDS


class SharedCache:
    """One run's access to ``cache``. ``run_lock`` holds its lease."""

    def __init__(self, cache: str, output: str, run_lock: lock.Lock) -> None:
        self._cache = cache
        self._output = output
        self._lease_directory = get_lease_directory(cache, output)
        lease_name = self._lease_directory.removeprefix(f"{cache}/")
        self._claim = f"{lease_name}\n".encode() + run_lock.owner
        self._held_names: set[str] = set()
        self._monitors: dict[bytes, _HeartbeatMonitor] = {}
        self._used_paths: set[str] = set()

    def try_lock(self, name: str) -> bool:
        """Take the lock ``name`` unless a live run holds it. It never blocks."""
        uri = self._get_lock_uri(name)
        claim = lock.read_lock(uri)
        if claim not in (None, self._claim) and self._is_abandoned(claim):
            self._break_lock(name, claim)
        elif claim == self._claim:
            # A retried request may have created this run's own lock.
            self._held_names.add(name)
            return True
        elif claim is not None:
            return False
        try:
            storage.create_exclusively(uri, self._claim)
        except FileExistsError:
            return False
        self._held_names.add(name)
        return True

    def unlock(self, name: str) -> None:
        """A lock that cannot be removed ends with this run's lease."""
        if name not in self._held_names:
            return
        self._held_names.remove(name)
        with suppress(OSError):
            if lock.read_lock(self._get_lock_uri(name)) == self._claim:
                storage.remove(self._get_lock_uri(name))

    @contextmanager
    def hold_lock(self, name: str, on_wait: Callable[[str], None]) -> Iterator[None]:
        """Wait for the lock ``name``. ``on_wait`` gets its holder, once."""
        if not self.try_lock(name):
            on_wait(self.describe_holder(name))
            while not self.try_lock(name):
                time.sleep(POLL_SECONDS)
        try:
            yield
        finally:
            self.unlock(name)

    def describe_holder(self, name: str) -> str:
        claim = lock.read_lock(self._get_lock_uri(name)) or b""
        return lock.describe_owner(claim.partition(b"\n")[2])

    def record_usage(self, uris: Iterable[str]) -> None:
        """Protect ``uris`` from `cm2ray cache --prune`. An earlier command's are released."""
        paths = {uri.removeprefix(f"{self._cache}/") for uri in uris}
        if paths <= self._used_paths:
            return
        self._used_paths |= paths
        usage = {
            "output": self._output,
            "owns_cache": self._cache == f"{self._output}/cache",
            "paths": sorted(self._used_paths),
        }
        write_record(f"{self._lease_directory}/{USAGE_FILE}", usage)

    def _get_lock_uri(self, name: str) -> str:
        return f"{self._cache}/{LOCKS_DIRECTORY}/{name}"

    def _is_abandoned(self, claim: bytes) -> bool:
        lease_name, _, owner = claim.partition(b"\n")
        # On a disk, a new lock file is empty for a moment.
        heartbeat = claim
        if owner:
            lease_uri = f"{self._cache}/{lease_name.decode(errors='replace')}/{lock.FILE_NAME}"
            lease = lock.read_lock(lease_uri)
            if lease is None or not lease.startswith(owner):
                return True
            heartbeat = lease
        return self._monitors.setdefault(claim, _HeartbeatMonitor()).is_expired(heartbeat)

    def _break_lock(self, name: str, abandoned_claim: bytes) -> None:
        """Under a second lock, so that one waiter cannot remove another waiter's new lock."""
        guard_name = f"{name}.break"
        if self.try_lock(guard_name):
            if lock.read_lock(self._get_lock_uri(name)) == abandoned_claim:
                storage.remove(self._get_lock_uri(name))
            self.unlock(guard_name)
