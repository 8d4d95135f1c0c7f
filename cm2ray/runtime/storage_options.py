"""Where Ray Train and Ray Tune keep their own files."""

from typing import Any

from pyarrow.fs import FileSystem, LocalFileSystem

from cm2ray import storage


def build_storage_options(uri: str) -> dict[str, Any]:
    """``RunConfig``'s filesystem and the path on it, which has no scheme.

    Without a filesystem, Ray parses the path as a URI, in which spaces, ``#`` and ``%`` are syntax.
    """
    if not storage.is_remote(uri):
        return {"storage_filesystem": LocalFileSystem(), "storage_path": uri}
    path = uri.removeprefix("s3://")
    bucket = path.partition("/")[0]
    # Unlike the S3FileSystem constructor, from_uri reads AWS_ENDPOINT_URL.
    filesystem, _ = FileSystem.from_uri(f"s3://{bucket}")
    return {"storage_filesystem": filesystem, "storage_path": path}
