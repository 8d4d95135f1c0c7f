"""Temporary changes to this process's environment variables and to a library's attributes."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set ``variables``. On exit, also undo what a library changed in the meantime."""
    saved_environment = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - saved_environment.keys():
            del os.environ[name]
        os.environ.update(saved_environment)


@contextmanager
def override_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    saved_value = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, saved_value)
