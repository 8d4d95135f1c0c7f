"""S3 failures from a scripted loopback server, and full disks from a file size limit."""

import errno
import os
import pickle
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import boto3
import pytest

from cm2ray import s3, storage

URI = "s3://bucket/file"
CONTENT = bytes(range(256))


class ScriptedHandler(BaseHTTPRequestHandler):
    """Responds with ``server.error``, or truncates the first ``server.truncation_count`` bodies."""

    def do_GET(self):
        status, body = 200, CONTENT
        if self.server.error:
            status, code = self.server.error
            body = f"<Error><Code>{code}</Code><Message>rejected</Message></Error>".encode()
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        if self.server.truncation_count:
            self.server.truncation_count -= 1
            body = body[:10]
        self.wfile.write(body)

    do_PUT = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedHandler) as server:
        server.error = None
        server.truncation_count = 0
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        s3.get_client.cache_clear()
        yield server
        server.shutdown()
        s3.get_client.cache_clear()


def test_concurrent_first_requests_create_one_client(server, monkeypatch):
    sessions = []
    create_session = boto3.Session

    def create_session_slowly():
        time.sleep(0.1)
        sessions.append(create_session())
        return sessions[-1]

    monkeypatch.setattr(boto3, "Session", create_session_slowly)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(storage.read_bytes, [URI] * 4)) == [CONTENT] * 4
    assert len(sessions) == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_does_not_reuse_parent_client(server):
    storage.read_bytes(URI)
    if (pid := os.fork()) == 0:
        os._exit(s3.get_client.cache_info().currsize)
    assert os.waitpid(pid, 0)[1] == 0


@pytest.mark.parametrize("error", [(400, "ExpiredToken"), (403, "AccessDenied")], ids=str)
def test_rejected_credentials_raise_permission_error(server, error):
    server.error = error
    with pytest.raises(PermissionError, match=URI):
        storage.read_bytes(URI)
    with pytest.raises(PermissionError, match=URI), storage.open_for_writing(URI) as path:
        Path(path).write_bytes(CONTENT)


def test_credentials_that_stay_expired_after_refresh_raise_permission_error(server, monkeypatch):
    monkeypatch.setenv("AWS_CREDENTIAL_EXPIRATION", "2001-01-01T00:00:00Z")
    with pytest.raises(PermissionError, match=f"{URI}.*expired"):
        storage.read_bytes(URI)


def test_truncated_download_is_retried_and_then_raises_os_error(server):
    server.truncation_count = 2
    assert storage.read_bytes(URI) == CONTENT
    server.truncation_count = 100
    with pytest.raises(OSError, match=URI):
        storage.read_range(URI, 0, len(CONTENT))


def test_ray_filesystem_uses_endpoint_and_pickles_no_secret(bucket):
    from cm2ray.runtime.storage_options import build_storage_options

    uri = f"{bucket}/été #1 100%25"
    # Tune writes this pickle into the bucket.
    pickled_options = pickle.dumps(build_storage_options(uri))
    assert os.environ["AWS_SECRET_ACCESS_KEY"].encode() not in pickled_options
    options = pickle.loads(pickled_options)
    with options["storage_filesystem"].open_output_stream(f"{options['storage_path']}/a") as file:
        file.write(CONTENT)
    assert storage.read_bytes(f"{uri}/a") == CONTENT


@contextmanager
def limit_file_size(byte_count):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("write", [storage.write_bytes, storage.create_exclusively])
def test_full_disk_error_names_file(tmp_path, write):
    with pytest.raises(OSError) as raised, limit_file_size(10):
        write(str(tmp_path / "file"), CONTENT)
    assert (raised.value.errno, raised.value.filename) == (errno.EFBIG, str(tmp_path / "file"))


def test_full_disk_error_names_log(tmp_path):
    from cm2ray.runtime.log import log_to_directory

    with (
        pytest.raises(OSError, match=str(tmp_path)),
        limit_file_size(10),
        log_to_directory(str(tmp_path)),
    ):
        print("a line of more than ten bytes")
