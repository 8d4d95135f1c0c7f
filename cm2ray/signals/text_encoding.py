"""Decoding the text files that users supply."""

import io
import json
from typing import BinaryIO, TextIO

from cm2ray import storage
from cm2ray.errors import UserError

_HEAD_BYTES = 2**16


def decode_text(content: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, and drop a byte-order mark. Callers add the file's name.

    Code pages such as Windows-1252 or GBK are rejected. The same bytes are valid in many of them,
    and a few labels are too little text for a statistical detector to choose the right one.
    """
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(describe_decoding_error(error, f"line {line_number}")) from None


def open_text(file: BinaryIO, errors: str = "strict") -> TextIO:
    """A stream that decodes ``file`` as ``decode_text`` does, with universal newlines."""
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    return io.TextIOWrapper(file, encoding, errors)


def read_text_head(uri: str) -> tuple[str, bool]:
    """The start of a text file, and whether the file may continue after it."""
    head = storage.read_range(uri, 0, _HEAD_BYTES)
    with open_text(io.BytesIO(head), errors="replace") as stream:
        return stream.read(), len(head) == _HEAD_BYTES


def describe_decoding_error(error: UnicodeDecodeError, subject: str) -> str:
    return (
        f"{subject} is not valid {error.encoding.upper()}, and the file does not say "
        "which other encoding it has. Save it as UTF-8 (in Excel, 'CSV UTF-8')"
    )
