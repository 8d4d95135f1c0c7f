"""``cm2ray cache``: the sizes of a cache's parts, and the removal of what no run uses.

A run uses the steps that its latest command planned, for as long as its output directory exists.
"""

import posixpath
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from cm2ray import storage
from cm2ray.errors import ResourceUnavailableError, UserError
from cm2ray.pipeline import lock
from cm2ray.pipeline.graph import CLIP_LIST_FILE, RECORD_FILE
from cm2ray.pipeline.shared_cache import RUNS_DIRECTORY, USAGE_FILE, get_lease_directory
from cm2ray.pipeline.workspace import MARKER_FILE, is_cache_inside_run
from cm2ray.records import read_record

_CLIP_DIRECTORIES = ("clips", "vectors", "sides")
_WEIGHT_FILE = re.compile(r"[\w-]+\.safetensors")
# Only names that cm2ray gives are removed: a part, then a key or a content hash.
_CACHE_FILE = re.compile(r"[a-z]+/(?:[\w-]+-)?[0-9a-f]{16,}(?:[./].*)?")


@dataclass
class CacheSummary:
    """The sizes are in bytes, by the cache's top-level directory."""

    outputs: list[str] = field(default_factory=list)
    sizes: Counter[str] = field(default_factory=Counter)
    unused_sizes: Counter[str] = field(default_factory=Counter)
    unused_names: list[str] = field(default_factory=list)


@dataclass
class _Usage:
    """``paths`` are relative to the cache. ``clip_keys`` has the keys in each directory."""

    paths: set[str] = field(default_factory=set)
    clip_keys: dict[str, set[str]] = field(default_factory=dict)

    def add_step_files(self, cache: str, path: str) -> None:
        if clip_list := read_record(f"{cache}/{path}/{CLIP_LIST_FILE}"):
            self.clip_keys.setdefault(clip_list["directory"], set()).update(clip_list["keys"])
        if record := read_record(f"{cache}/{path}/{RECORD_FILE}"):
            names = _WEIGHT_FILE.findall(storage.encode_json(record).decode())
            self.paths.update(f"weights/{name}" for name in names)

    def includes(self, name: str) -> bool:
        directory = "/".join(name.split("/")[:2])
        if name.partition("/")[0] in _CLIP_DIRECTORIES:
            key = posixpath.basename(name).partition(".")[0]
            return key in self.clip_keys.get(directory, ())
        return directory in self.paths


def locate_cache(path: str) -> str:
    """``path`` is a cache, or the output of a run that has its own cache."""
    uri = storage.resolve_uri(path)
    is_marked = storage.exists(f"{uri}/{MARKER_FILE}")
    if is_marked and any(storage.list_files(f"{uri}/cache")):
        return f"{uri}/cache"
    is_output = any(storage.list_files(f"{uri}/logs")) or storage.exists(f"{uri}/metrics.json")
    if is_output or not (is_marked or is_cache_inside_run(uri)):
        raise UserError(f"{uri} is not a cm2ray cache. Name the directory that cache= gave")
    return uri


def summarize_cache(cache: str) -> CacheSummary:
    summary = CacheSummary()
    usage = _Usage()
    files = dict(storage.list_files(cache))
    for name in files:
        if name.startswith(f"{RUNS_DIRECTORY}/") and name.endswith(f"/{USAGE_FILE}"):
            _add_run(cache, storage.get_parent(name), summary, usage)
    for name, metadata in files.items():
        part = name.partition("/")[0] if "/" in name else "other"
        summary.sizes[part] += metadata.size
        if _CACHE_FILE.fullmatch(name) and not usage.includes(name):
            summary.unused_sizes[part] += metadata.size
            summary.unused_names.append(name)
    return summary


def _add_run(cache: str, lease_path: str, summary: CacheSummary, usage: _Usage) -> None:
    record = read_record(f"{cache}/{lease_path}/{USAGE_FILE}")
    if record is None:
        return
    output = record["output"]
    # This host cannot tell whether a directory on another host's disk still exists.
    is_visible = get_lease_directory(cache, output) == f"{cache}/{lease_path}"
    # A run's own cache moves with it, when its directory is renamed.
    is_owner = record["owns_cache"] and is_cache_inside_run(cache)
    if is_visible and not is_owner and not storage.exists(f"{output}/{MARKER_FILE}"):
        return
    summary.outputs.append(output)
    usage.paths.add(lease_path)
    for path in set(record["paths"]) - usage.paths:
        usage.paths.add(path)
        # A search's journal is a file. All other paths are the directories of steps.
        if not path.endswith(".json"):
            usage.add_step_files(cache, path)


def prune_cache(cache: str) -> CacheSummary:
    """Remove what no run uses, and return the summary from before that."""
    runs_directory = f"{cache}/{RUNS_DIRECTORY}"
    with lock.Lock({"cache": runs_directory}):
        names = [name for name, _ in storage.list_files(runs_directory)]
        leases = [
            f"{runs_directory}/{name}" for name in names if name.endswith(f"/{lock.FILE_NAME}")
        ]
        if live_lease := lock.find_live_lock(leases):
            raise ResourceUnavailableError(
                f"A run is using {cache} ({lock.describe_owner(live_lease.content)}). Prune it "
                "when no run is"
            )
        summary = summarize_cache(cache)
        uris = [f"{cache}/{name}" for name in summary.unused_names]
        # Records go first, so that an interrupted pruning leaves no step without its files.
        records = [uri for uri in uris if uri.endswith(f"/{RECORD_FILE}")]
        with ThreadPoolExecutor(storage.NUM_CONNECTIONS) as pool:
            list(pool.map(storage.remove, records))
            list(pool.map(storage.remove, uris))
    return summary
