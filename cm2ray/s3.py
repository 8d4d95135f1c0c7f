"""The process's S3 client, and its errors as ``OSError``. ``storage`` is its only user."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

SCHEME = "s3://"

_MAX_POOL_CONNECTIONS = 32
_MAX_DOWNLOAD_ATTEMPTS = 5
_EXPIRED_CREDENTIAL_CODES = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired")
_client_lock = threading.Lock()


@cache
def get_client() -> Any:
    import boto3
    from botocore.config import Config

    # The waits between 15 attempts add up to about a minute, which outlasts a server's restart.
    retries = {
        "mode": "standard",
        "total_max_attempts": int(os.environ.get("AWS_MAX_ATTEMPTS", 15)),
    }
    config = Config(max_pool_connections=_MAX_POOL_CONNECTIONS, retries=retries)
    return boto3.Session().client("s3", config=config)


def _reset_client() -> None:
    """A forked child that shared its parent's connections could read its parent's responses."""
    global _client_lock
    _client_lock = threading.Lock()
    get_client.cache_clear()


os.register_at_fork(after_in_child=_reset_client)


@contextmanager
def access_object(uri: str) -> Iterator[tuple[Any, str, str]]:
    from boto3.exceptions import Boto3Error
    from botocore.exceptions import BotoCoreError, ClientError
    from urllib3.exceptions import HTTPError

    bucket, _, key = uri.removeprefix(SCHEME).partition("/")
    try:
        # A client is thread-safe, but its creation is not.
        with _client_lock:
            client = get_client()
        yield client, bucket, key
    except ClientError as error:
        code = error.response["Error"]["Code"]
        if code in ("404", "NoSuchKey"):
            raise FileNotFoundError(f"{uri}: no such file") from None
        if code in _EXPIRED_CREDENTIAL_CODES:
            raise PermissionError(f"{uri}: the S3 credentials are expired or invalid") from None
        if code == "400":
            # The response to a HEAD request has no body that could give the reason.
            raise OSError(f"{uri}: {error}; the S3 credentials may be expired") from None
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        if status == 403:
            raise PermissionError(f"{uri}: access is denied; check the S3 credentials") from None
        if status in (409, 412):
            raise FileExistsError(f"{uri}: {error}") from None
        raise OSError(f"{uri}: {error}") from None
    except (BotoCoreError, Boto3Error, HTTPError, ValueError) as error:
        raise OSError(f"{uri}: {error}") from None
    except RuntimeError as error:
        # botocore raises this type when a credential provider returns expired credentials.
        if "expired" not in str(error):
            raise
        raise PermissionError(f"{uri}: {error}") from None


def download_bytes(uri: str, **options: str) -> bytes:
    """botocore retries a request, but not a failure while the response body is read."""
    from botocore.exceptions import BotoCoreError
    from urllib3.exceptions import HTTPError

    with access_object(uri) as (client, bucket, key):
        for _ in range(_MAX_DOWNLOAD_ATTEMPTS - 1):
            body = client.get_object(Bucket=bucket, Key=key, **options)["Body"]
            with suppress(BotoCoreError, HTTPError):
                return body.read()
        return client.get_object(Bucket=bucket, Key=key, **options)["Body"].read()


def list_objects(
    directory: str, name_prefix: str, recursive: bool
) -> Iterator[tuple[str, int, str]]:
    """Each object's name relative to ``directory``, its size and its ETag."""
    for prefix, page in _list_pages(directory, name_prefix, "" if recursive else "/"):
        for item in page.get("Contents", ()):
            if not item["Key"].endswith("/"):
                yield item["Key"].removeprefix(prefix), item["Size"], item["ETag"]


def list_directories(directory: str) -> Iterator[str]:
    for prefix, page in _list_pages(directory, "", "/"):
        for item in page.get("CommonPrefixes", ()):
            yield item["Prefix"].removeprefix(prefix).removesuffix("/")


def _list_pages(directory: str, name_prefix: str, delimiter: str) -> Iterator[tuple[str, Any]]:
    """Each page of the listing, after the key prefix of ``directory``."""
    with access_object(directory) as (client, bucket, key):
        prefix = f"{key}/" if key else ""
        paginator = client.get_paginator("list_objects_v2")
        pages = paginator.paginate(Bucket=bucket, Prefix=prefix + name_prefix, Delimiter=delimiter)
        for page in pages:
            yield prefix, page
