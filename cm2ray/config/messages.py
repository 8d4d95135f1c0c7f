"""Pydantic's validation errors as messages for the user."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from pydantic import (
    ValidationError,
)
from pydantic_core import ErrorDetails

from cm2ray.config.keys import find_nearest_key, list_known_keys
from cm2ray.errors import UserError

_MAX_EXPLAINED_ERRORS = 50


@contextmanager
def convert_validation_errors(prefix: str = "") -> Iterator[None]:
    """Raise a ``ValidationError`` as a ``UserError``, with ``prefix`` before each line."""
    try:
        yield
    except ValidationError as error:
        # The suggestion for each unknown key takes milliseconds.
        errors = error.errors()[:_MAX_EXPLAINED_ERRORS]
        lines = [prefix + line for line in explain_errors(errors)]
        raise UserError("\n".join(lines)) from None


def explain_errors(errors: Iterable[ErrorDetails]) -> Iterator[str]:
    expectations: dict[tuple[str, str], list[str]] = {}
    for error in errors:
        key = ".".join(map(str, error["loc"]))
        if error["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
            yield f"Unknown key {key!r}. Did you mean {find_nearest_key(key)!r}?"
        elif error["type"] == "missing":
            yield f"{key} is not set: add {key}=... to the command"
        elif error["type"] == "value_error":
            yield f"{key}: {error['ctx']['error']}".removeprefix(": ")
        else:
            # Each alternative of a union fails separately, under a name added to the key.
            key = next((known for known in list_known_keys() if key.startswith(f"{known}.")), key)
            expected = re.sub(r"^Input should be |, unable to .*", "", error["msg"])
            expectations.setdefault((key, repr(error["input"])), []).append(expected)
    for (key, received), alternatives in expectations.items():
        yield f"{key} is {received}; expected {' or '.join(alternatives)}"
