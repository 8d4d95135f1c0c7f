"""Sending Ray's and the libraries' output to a log file."""

import io
import logging
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Buffer, Iterator
from contextlib import (
    AbstractContextManager,
    contextmanager,
    nullcontext,
    redirect_stderr,
    redirect_stdout,
)
from typing import Any

from cm2ray import storage
from cm2ray.runtime.log_upload import upload_log
from cm2ray.runtime.ray_errors import find_user_error


@contextmanager
def log_to_directory(directory: str, lock: AbstractContextManager | None = None) -> Iterator[None]:
    """Log to a new file in ``directory``, once ``lock`` is held. Unwrap Ray's errors."""
    uri = f"{directory}/{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"
    try:
        with lock or nullcontext(), _log_to_file(uri):
            yield
    except Exception as error:
        if cause := find_user_error(error):
            raise cause from None
        error.add_note(f"The full log is {uri}")
        raise


@contextmanager
def log_native_stderr() -> Iterator[None]:
    """Within ``log_to_directory``, also log what Ray's C++ code writes to standard error."""
    saved_stderr = os.dup(2)
    os.dup2(sys.stderr.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved_stderr, 2)
        os.close(saved_stderr)


class _LogFile(io.FileIO):
    def write(self, content: Buffer, /) -> int:
        with storage.name_path_in_disk_errors(str(self.name)):
            return super().write(content)


def _open_log(path: str) -> io.TextIOWrapper:
    buffer = io.BufferedWriter(_LogFile(path, "w"))
    return io.TextIOWrapper(buffer, "utf-8", "backslashreplace", line_buffering=True)


@contextmanager
def _log_to_file(uri: str) -> Iterator[None]:
    """A local log grows in place. A remote one grows in a temporary file, which is uploaded."""
    with tempfile.TemporaryDirectory(prefix="cm2ray-") as temporary_directory:
        path = f"{temporary_directory}/log" if storage.is_remote(uri) else uri
        os.makedirs(storage.get_parent(path), exist_ok=True)
        with (
            nullcontext() if path == uri else upload_log(path, uri),
            _open_log(path) as log,
            redirect_stdout(log),
            redirect_stderr(log),
            _redirect_handlers(log),
        ):
            try:
                yield
            except BaseException:
                traceback.print_exc()
                raise


@contextmanager
def _redirect_handlers(log: Any) -> Iterator[None]:
    """Libraries' log handlers keep the stream that was current when they were created."""

    def replace_streams(old_streams: tuple[object, ...], target: Any) -> None:
        for logger in logging.root.manager.loggerDict.values():
            for handler in getattr(logger, "handlers", ()):
                if vars(handler).get("stream") in old_streams:
                    # transformers binds `flush` to its first stream, which may be a closed log.
                    vars(handler).pop("flush", None)
                    handler.setStream(target)

    replace_streams((sys.__stdout__, sys.__stderr__), log)
    try:
        yield
    finally:
        replace_streams((log,), sys.__stderr__)
