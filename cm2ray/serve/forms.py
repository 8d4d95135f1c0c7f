"""Receiving a multipart form within a size limit, and checking its field names."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import NamedTuple

from fastapi import HTTPException, Request
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from cm2ray.errors import UserError, suggest_name

# A stalled upload would otherwise count against `max_requests` for as long as it is connected.
IDLE_TIMEOUT_SECONDS = 30

_MAX_PART_COUNT = 100
_MAX_TEXT_BYTES = 1024
_TRUNCATED_BODY = "The request is truncated: its body ends before the last multipart boundary"


class FormFields(NamedTuple):
    """The names that an endpoint accepts."""

    files: Sequence[str]
    options: Sequence[str]


class Form(NamedTuple):
    files: dict[str, UploadFile]
    options: dict[str, str]


class _CompletionTrackingParser(MultiPartParser):
    """Starlette's parser accepts a body that ends in the middle of a file."""

    is_complete = False

    def on_end(self) -> None:
        self.is_complete = True


@asynccontextmanager
async def receive_form(
    request: Request, fields: FormFields, max_megabytes: float
) -> AsyncIterator[Form]:
    """The form's files are open until the block ends."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise HTTPException(
            HTTPStatus.UNSUPPORTED_MEDIA_TYPE,
            f"Send multipart/form-data with a file for at least one of: {', '.join(fields.files)}",
        )
    parser = _CompletionTrackingParser(
        request.headers,
        _stream_body(request, max_megabytes),
        max_files=_MAX_PART_COUNT,
        max_fields=_MAX_PART_COUNT,
        max_part_size=_MAX_TEXT_BYTES,
    )
    try:
        form_data = await parser.parse()
    except MultiPartException as error:
        raise HTTPException(HTTPStatus.BAD_REQUEST, error.message) from None
    try:
        if not parser.is_complete:
            raise HTTPException(HTTPStatus.BAD_REQUEST, _TRUNCATED_BODY)
        yield _validate_fields(form_data, fields)
    finally:
        await form_data.close()


def _require_size(byte_count: int, max_megabytes: float) -> None:
    if byte_count > max_megabytes * 2**20:
        raise HTTPException(
            HTTPStatus.CONTENT_TOO_LARGE,
            f"The request is larger than the limit of {max_megabytes:g} MB",
        )


async def _stream_body(request: Request, max_megabytes: float) -> AsyncGenerator[bytes]:
    _require_size(int(request.headers.get("content-length", 0)), max_megabytes)
    chunks = request.stream()
    byte_count = 0
    while chunk := await _receive_chunk(chunks):
        byte_count += len(chunk)
        _require_size(byte_count, max_megabytes)
        yield chunk
    if not byte_count:
        raise HTTPException(HTTPStatus.BAD_REQUEST, "The request's body is empty")


async def _receive_chunk(chunks: AsyncIterator[bytes]) -> bytes:
    """The result is empty at the end of the body."""
    try:
        async with asyncio.timeout(IDLE_TIMEOUT_SECONDS):
            return await anext(chunks, b"")
    except TimeoutError:
        raise HTTPException(
            HTTPStatus.REQUEST_TIMEOUT, f"The upload sent no data for {IDLE_TIMEOUT_SECONDS} s"
        ) from None
    except ClientDisconnect:
        raise HTTPException(HTTPStatus.BAD_REQUEST, _TRUNCATED_BODY) from None


def _validate_fields(form_data: FormData, fields: FormFields) -> Form:
    name_counts = Counter(name for name, _ in form_data.multi_items())
    known_names = [*fields.files, *fields.options]
    form = Form({}, {})
    for name, value in form_data.items():
        if name not in known_names:
            raise UserError(
                f"There is no field {name!r}; the model's sensors are {', '.join(fields.files)}."
                f"{suggest_name(name, known_names)}"
            )
        if name_counts[name] > 1:
            raise UserError(f"{name} is specified twice")
        if isinstance(value, str):
            if name in fields.files:
                raise UserError(f"{name}: upload a file. The server accepts no path or URL")
            form.options[name] = value
        elif name not in fields.files:
            raise UserError(f"{name} must be a text field, not a file")
        elif not value.size:
            raise UserError(f"{name}: the file is empty")
        else:
            form.files[name] = value
    return form
