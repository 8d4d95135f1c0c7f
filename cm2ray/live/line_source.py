"""Complete lines of text, as they arrive on a pipe or are appended to a file."""

import codecs
import io
import json
import os
import stat
import sys
import time
from collections.abc import Iterator
from itertools import chain

from cm2ray.errors import UserError
from cm2ray.live.feed import FeedInterruptedError
from cm2ray.signals.series_text import MAX_LINE_CHARACTERS

STANDARD_INPUT = "-"

_READ_BYTES = 2**16
_POLL_SECONDS = 0.05


def _is_replaced(path: str, descriptor: int) -> bool:
    """Whether a logger has truncated the file, or has started another under its name."""
    try:
        current = os.stat(path)
    except FileNotFoundError:
        return False
    is_truncated = current.st_size < os.lseek(descriptor, 0, os.SEEK_CUR)
    return is_truncated or not os.path.samestat(current, os.fstat(descriptor))


def _read_blocks(path: str) -> Iterator[bytes]:
    """A pipe ends when its writer closes it. A named regular file is followed indefinitely."""
    is_named = path != STANDARD_INPUT
    with open(path if is_named else sys.stdin.fileno(), "rb", 0, closefd=is_named) as file:
        is_followed = is_named and stat.S_ISREG(os.fstat(file.fileno()).st_mode)
        while True:
            if block := file.read(_READ_BYTES):
                yield block
            elif not is_followed:
                return
            elif _is_replaced(path, file.fileno()):
                raise FeedInterruptedError("its file was replaced or truncated")
            else:
                time.sleep(_POLL_SECONDS)


def iterate_line_chunks(path: str) -> Iterator[str]:
    """Each chunk ends with a line break, except the last one of a pipe."""
    blocks = _read_blocks(path)
    first_block = next(blocks, b"")
    decoder = codecs.getincrementaldecoder(json.detect_encoding(first_block))("replace")
    newline_decoder = io.IncrementalNewlineDecoder(decoder, translate=True)
    pending = ""
    for block in chain([first_block], blocks):
        text = pending + newline_decoder.decode(block)
        lines, line_break, pending = text.rpartition("\n")
        if len(pending) > MAX_LINE_CHARACTERS:
            raise UserError(f"it has a line of over {MAX_LINE_CHARACTERS:,} characters")
        if line_break:
            yield lines + line_break
    yield pending + newline_decoder.decode(b"", final=True)
