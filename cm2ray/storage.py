"""Files on a local disk or under ``s3://``, behind one set of functions.

Every write is atomic: a file is absent or complete. Both backends raise ``OSError`` on failure.
"""

import errno
import hashlib
import json
import os
import posixpath
import re
import shutil
import stat
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, NamedTuple

from cm2ray import s3

NUM_CONNECTIONS = 16
_MIN_FILES_FOR_LISTING = 8
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_working_directory = ""


class FileMetadata(NamedTuple):
    """Identifies a version of a file without reading its content."""

    size: int
    version: str


def is_remote(uri: str) -> bool:
    return uri.startswith(s3.SCHEME)


def resolve_uri(path: str | os.PathLike[str], base: str = "") -> str:
    """Resolve ``path`` against the directory ``base``, or against the working directory."""
    path = os.fspath(path)
    if "@" in path.partition("://")[2].partition("/")[0] or re.match(r"\w+://\w+:.*@", path):
        raise OSError("A URI must not hold credentials; give those in AWS's environment variables")
    if is_remote(path):
        return path.rstrip("/")
    if "://" in path:
        raise OSError(f"{path}: only local paths and s3:// URIs are supported")
    if is_remote(base) and not os.path.isabs(path):
        return s3.SCHEME + posixpath.normpath(f"{base.removeprefix(s3.SCHEME)}/{path}")
    return os.path.abspath(os.path.join(_working_directory, base, os.path.expanduser(path)))


@contextmanager
def resolve_paths_from(directory: str) -> Iterator[None]:
    """Make ``resolve_uri`` take ``directory`` as the working directory. It need not exist."""
    global _working_directory
    previous_directory = _working_directory
    _working_directory = directory
    try:
        yield
    finally:
        _working_directory = previous_directory


def get_parent(uri: str) -> str:
    return posixpath.dirname(uri)


def get_real_parent(uri: str) -> str:
    """The parent of ``uri`` with symbolic links resolved, so that ``..`` is unambiguous."""
    return get_parent(uri) if is_remote(uri) else os.path.realpath(get_parent(uri))


def compute_digest(value: object, describe: Callable[[Any], object] = vars) -> str:
    """A hash of JSON-like content, dataclasses included."""
    text = json.dumps(value, sort_keys=True, default=describe)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


@contextmanager
def name_path_in_disk_errors(path: str) -> Iterator[None]:
    """Add ``path`` to the error of a full disk, which ``write`` reports without a file name."""
    try:
        yield
    except OSError as error:
        if error.errno not in _DISK_FULL_ERRNOS:
            raise
        raise OSError(error.errno, error.strerror, path) from None


@contextmanager
def _replace_atomically(path: str) -> Iterator[Path]:
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_file = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with name_path_in_disk_errors(path):
            yield temporary_file
            temporary_file.replace(target)
    finally:
        temporary_file.unlink(missing_ok=True)


def read_bytes(uri: str) -> bytes:
    if not is_remote(uri):
        return Path(uri).read_bytes()
    return s3.download_bytes(uri)


def read_range(uri: str, offset: int, length: int) -> bytes:
    """Read up to ``length`` bytes from ``offset``, which must lie inside the file."""
    if not is_remote(uri):
        with open(uri, "rb") as file:
            file.seek(offset)
            return file.read(length)
    return s3.download_bytes(uri, Range=f"bytes={offset}-{offset + length - 1}")


def write_bytes(uri: str, content: bytes) -> None:
    if is_remote(uri):
        with s3.access_object(uri) as (client, bucket, key):
            client.put_object(Bucket=bucket, Key=key, Body=content)
    else:
        with _replace_atomically(uri) as temporary_file:
            temporary_file.write_bytes(content)


def create_exclusively(uri: str, content: bytes) -> None:
    """Create ``uri`` or raise ``FileExistsError``. Only one of concurrent callers succeeds."""
    if is_remote(uri):
        with s3.access_object(uri) as (client, bucket, key):
            client.put_object(Bucket=bucket, Key=key, Body=content, IfNoneMatch="*")
    else:
        os.makedirs(get_parent(uri), exist_ok=True)
        with name_path_in_disk_errors(uri), open(uri, "xb") as file:
            file.write(content)


def read_json(uri: str) -> Any:
    return json.loads(read_bytes(uri))


def encode_json(value: object) -> bytes:
    return json.dumps(value, indent=1, default=vars).encode() + b"\n"


def write_json(uri: str, value: object) -> None:
    write_bytes(uri, encode_json(value))


@contextmanager
def open_for_reading(uri: str) -> Iterator[str]:
    """A local path with the file's content. A remote file is downloaded once, to disk."""
    if not is_remote(uri):
        yield uri
        return
    with tempfile.TemporaryDirectory(prefix="cm2ray-") as directory:
        path = os.path.join(directory, "file" + posixpath.splitext(uri)[1])
        with name_path_in_disk_errors(path), s3.access_object(uri) as (client, bucket, key):
            client.download_file(bucket, key, path)
        yield path


@contextmanager
def open_for_writing(uri: str) -> Iterator[str]:
    """A local path to write to. The file appears at ``uri`` if the block ends without error."""
    if not is_remote(uri):
        with _replace_atomically(uri) as temporary_file:
            yield str(temporary_file)
        return
    with tempfile.TemporaryDirectory(prefix="cm2ray-") as directory:
        path = os.path.join(directory, "file")
        with name_path_in_disk_errors(path):
            yield path
        # upload_file would replace a ClientError with an error that has no status code.
        with open(path, "rb") as file, s3.access_object(uri) as (client, bucket, key):
            client.upload_fileobj(file, bucket, key)


def copy(source: str, target: str) -> None:
    with open_for_reading(source) as source_path, open_for_writing(target) as target_path:
        shutil.copyfile(source_path, target_path)


def get_metadata(uri: str) -> FileMetadata | None:
    """The file's size with its ETag or modification time; ``None`` if it is not a file."""
    with suppress(FileNotFoundError, NotADirectoryError):
        if is_remote(uri):
            with s3.access_object(uri) as (client, bucket, key):
                if not key:
                    return None
                head = client.head_object(Bucket=bucket, Key=key)
            return FileMetadata(head["ContentLength"], head["ETag"])
        status = os.stat(uri)
        if stat.S_ISREG(status.st_mode):
            return FileMetadata(status.st_size, str(status.st_mtime_ns))
    return None


def get_age_seconds(uri: str) -> float:
    """The time since the file was written. On S3, both times are the server's."""
    if not is_remote(uri):
        return time.time() - os.path.getmtime(uri)
    with s3.access_object(uri) as (client, bucket, key):
        head = client.head_object(Bucket=bucket, Key=key)
    server_time = parsedate_to_datetime(head["ResponseMetadata"]["HTTPHeaders"]["date"])
    return (server_time - head["LastModified"]).total_seconds()


def exists(uri: str) -> bool:
    return get_metadata(uri) is not None


def get_all_metadata(uris: Iterable[str]) -> dict[str, FileMetadata | None]:
    """``get_metadata`` for many files.

    A remote directory with many requested files is listed, which returns 1,000 files per request.
    """
    metadata: dict[str, FileMetadata | None] = {}
    remote_uris_by_directory: dict[str, list[str]] = {}
    for uri in set(uris):
        if is_remote(uri):
            remote_uris_by_directory.setdefault(get_parent(uri), []).append(uri)
        else:
            metadata[uri] = get_metadata(uri)

    def query_directory(directory: str) -> dict[str, FileMetadata | None]:
        requested_uris = remote_uris_by_directory[directory]
        if len(requested_uris) < _MIN_FILES_FOR_LISTING:
            return {uri: get_metadata(uri) for uri in requested_uris}
        listing = dict(list_files(directory, recursive=False))
        return {uri: listing.get(posixpath.basename(uri)) for uri in requested_uris}

    with ThreadPoolExecutor(NUM_CONNECTIONS) as pool:
        for directory_metadata in pool.map(query_directory, remote_uris_by_directory):
            metadata |= directory_metadata
    return metadata


def list_files(
    directory: str, recursive: bool = True, name_prefix: str = ""
) -> Iterator[tuple[str, FileMetadata]]:
    """The files under ``directory``, unordered, by relative name. Empty if it does not exist.

    Only the relative names that start with ``name_prefix`` are listed.
    """
    if is_remote(directory):
        for name, size, etag in s3.list_objects(directory, name_prefix, recursive):
            yield name, FileMetadata(size, etag)
        return
    for root, _, names in os.walk(directory, followlinks=True):
        relative_root = os.path.join(root[len(directory) :].lstrip("/"), "")
        for name in names:
            relative_name = relative_root + name
            if relative_name.startswith(name_prefix) and (
                metadata := get_metadata(os.path.join(root, name))
            ):
                yield relative_name, metadata
        if not recursive:
            return


def list_directories(directory: str) -> list[str]:
    """The sorted names of the directories directly in ``directory``. Empty if it does not exist."""
    if not is_remote(directory):
        _, names, _ = next(os.walk(directory), ("", [], []))
        return sorted(names)
    return sorted(s3.list_directories(directory))


def remove(uri: str) -> None:
    if is_remote(uri):
        with s3.access_object(uri) as (client, bucket, key):
            client.delete_object(Bucket=bucket, Key=key)
    else:
        Path(uri).unlink(missing_ok=True)


def remove_directory(directory: str) -> None:
    if is_remote(directory):
        for name, _ in list(list_files(directory)):
            remove(f"{directory}/{name}")
    elif os.path.isdir(directory):
        shutil.rmtree(directory)


def remove_temporary_files(directory: str) -> None:
    """Remove the files left by killed writers. No other process may be writing to ``directory``."""
    if is_remote(directory):
        return
    for temporary_file in Path(directory).glob(".*.partial"):
        temporary_file.unlink()
