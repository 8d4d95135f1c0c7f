"""A run's directories, their lock, and its console."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial

from cm2ray import storage
from cm2ray.config import Settings
from cm2ray.errors import ResourceUnavailableError, UserError
from cm2ray.pipeline.lock import FILE_NAME, Lock, find_live_lock
from cm2ray.pipeline.run_record import MARKER_FILE
from cm2ray.pipeline.shared_cache import RUNS_DIRECTORY, SharedCache, get_lease_directory
from cm2ray.pipeline.tracking import describe_run
from cm2ray.report import terminal
from cm2ray.runtime.log import log_to_directory
from cm2ray.signals.fingerprints import FileIndex
from cm2ray.signals.recordings import is_hidden
from cm2ray.tracking.interface import Tracker
from cm2ray.tracking.registry import create_tracker
from cm2ray.tracking.session import TrackingSession, open_session


def validate_directory(uri: str, key: str, marker_file: str, creator: str) -> None:
    """Reject a directory that has files but no ``marker_file``. ``key`` is the setting's name."""
    if "/runtime_resources/working_dir_files/" in uri:
        raise UserError(
            f"{key}: {uri} lies in Ray's temporary copy of --working-dir, which is deleted after "
            f"the job. Give {key} as an absolute path or an s3:// URI"
        )
    if storage.exists(uri):
        raise UserError(f"{key}: {uri} is a file; name a directory")
    if storage.exists(f"{uri}/{marker_file}"):
        return
    for name, _ in storage.list_files(uri):
        # A concurrent run may have marked the directory just now.
        if not is_hidden(name) and not storage.exists(f"{uri}/{marker_file}"):
            raise UserError(
                f"{key}: {uri} holds files that are not from {creator}, such as {name}. "
                "Name a new or empty directory"
            )


def is_cache_inside_run(cache: str) -> bool:
    return cache.endswith("/cache") and storage.exists(f"{storage.get_parent(cache)}/{MARKER_FILE}")


class Workspace:
    """``output`` gets the results, and ``cache`` gets all that the job graph stores."""

    def __init__(self, settings: Settings) -> None:
        self.output = storage.resolve_uri(settings.output)
        self.cache = storage.resolve_uri(settings.cache or f"{self.output}/cache")
        self.weights_directory = f"{self.cache}/weights"
        self.curves_directory = f"{self.output}/tensorboard"
        self.lease_directory = get_lease_directory(self.cache, self.output)
        self.lock = Lock({"output": self.output, "cache": self.lease_directory})
        self.shared_cache = SharedCache(self.cache, self.output, self.lock)
        self.console = terminal.create_console(sys.stdout)
        # Set while a run with trackers is open.
        self.tracking: TrackingSession | None = None
        self._trackers: dict[str, Tracker] = {
            name: create_tracker(name) for name in settings.trackers
        }
        self._run_description = describe_run(settings, self.output)
        self._marked_directories = {"output": self.output}
        if settings.cache and not is_cache_inside_run(self.cache):
            self._marked_directories["cache"] = self.cache
        for key, uri in self._marked_directories.items():
            validate_directory(uri, key, MARKER_FILE, "a cm2ray run")

    @cached_property
    def file_index(self) -> FileIndex:
        return FileIndex(f"{self.cache}/files.json")

    def prepare_cache(self) -> str:
        """The cache's directory, for work that precedes the run's start."""
        self.write_markers()
        return self.cache

    def write_markers(self) -> None:
        for uri in self._marked_directories.values():
            storage.write_json(f"{uri}/{MARKER_FILE}", {"made_by": "cm2ray"})

    @contextmanager
    def open(self) -> Iterator[None]:
        """Mark and lock the directories, and log all output but the console's to a file."""
        self.write_markers()
        with log_to_directory(f"{self.output}/logs", self.lock):
            # The lease comes first, so either this run sees a pruning or the pruning sees this run.
            if find_live_lock([f"{self.cache}/{RUNS_DIRECTORY}/{FILE_NAME}"]):
                raise ResourceUnavailableError(
                    f"cache: {self.cache} is being pruned. Wait for that"
                )
            with self._open_tracking():
                yield

    @contextmanager
    def _open_tracking(self) -> Iterator[None]:
        if not self._trackers:
            yield
            return
        print_warning = partial(self.console.print, style="yellow")
        with open_session(self._run_description, self._trackers, print_warning) as self.tracking:
            yield
