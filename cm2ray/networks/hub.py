"""Files on the Hugging Face Hub, named by ``hf://`` URIs or by their web addresses."""

import posixpath
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import huggingface_hub
from huggingface_hub import constants, errors

from cm2ray.errors import UserError

_PREFIXES = ("hf://", "https://huggingface.co/", "https://hf.co/")
_DOWNLOAD_ERRORS = (
    OSError,
    RuntimeError,
    ValueError,
    errors.HTTPError,
    errors.RevisionResolutionError,
    errors.XetDownloadError,
)
_MAX_TIMEOUT_SECONDS = 86_400

# A much larger HF_HUB_ETAG_TIMEOUT, meant as no limit, overflows in the client's sockets.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)


def is_on_hub(uri: str) -> bool:
    return uri.startswith(_PREFIXES)


@contextmanager
def _access_hub(uri: str) -> Iterator[huggingface_hub.HfUri]:
    """Parse ``uri``, and turn each failure of the client into a ``UserError``."""
    try:
        yield huggingface_hub.parse_hf_uri(uri)
    except errors.HfUriError as error:
        raise UserError(str(error)) from None
    except _DOWNLOAD_ERRORS as error:
        raise UserError(
            f"Could not download {uri} ({type(error).__name__}). Check the name and the "
            "connection, or fetch it another way and give its path in the same setting"
        ) from None


def pin_revision(uri: str) -> str:
    """``uri`` with the commit that its branch or tag names. Offline, that is the cached one."""
    with _access_hub(uri) as location:
        if location.is_bucket:
            raise UserError(
                f"{uri} is in a bucket, which has no commit that identifies its content. "
                "Download it with `hf buckets cp`, and give its path"
            )
        revision = huggingface_hub.resolve_revision(
            location.id, repo_type=location.type, revision=location.revision
        )
    pinned = replace(location, revision=revision.resolved).to_uri()
    return pinned.replace("hf://models/", "hf://", 1).rstrip("/")


def exists(uri: str) -> bool:
    """Whether a pinned ``uri`` is a file. The client's cache answers if it can."""
    with _access_hub(uri) as location:
        if not location.path_in_repo:
            return False
        file = location.id, location.path_in_repo
        repo_type, revision = location.type, location.revision
        cached = huggingface_hub.try_to_load_from_cache(
            *file, repo_type=repo_type, revision=revision
        )
        if cached is not None:
            return isinstance(cached, str)
        try:
            huggingface_hub.hf_hub_download(
                *file, repo_type=repo_type, revision=revision, dry_run=True
            )
        except errors.RemoteEntryNotFoundError:
            return False
    return True


def download_file(uri: str) -> str:
    """The file's path in the client's cache."""
    with _access_hub(uri) as location:
        return huggingface_hub.hf_hub_download(
            location.id, location.path_in_repo, repo_type=location.type, revision=location.revision
        )


def download_directory(uri: str, patterns: Sequence[str]) -> str:
    """The directory's path in the client's cache, with the files that match ``patterns``."""
    with _access_hub(uri) as location:
        directory = location.path_in_repo
        snapshot = huggingface_hub.snapshot_download(
            location.id,
            repo_type=location.type,
            revision=location.revision,
            allow_patterns=[posixpath.join(directory, pattern) for pattern in patterns],
            ignore_patterns=posixpath.join(directory, "*/*"),
        )
    return posixpath.join(snapshot, directory)
