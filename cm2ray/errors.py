"""Errors that the user can fix."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class UserError(Exception):
    """Bad input or settings. The command line prints the message alone and exits with 2."""


class ResourceUnavailableError(UserError):
    """A resource that the run needs is unavailable. The same command may succeed later."""


class CorruptFileError(UserError):
    """A file that cm2ray wrote is missing, truncated or fails its checksum."""

    def __init__(self, uri: str) -> None:
        super().__init__(uri)
        self.uri = uri

    def __str__(self) -> str:
        return f"{self.uri} is corrupt: it is missing, truncated or fails its checksum"


@contextmanager
def prefix_user_errors(source_name: str) -> Iterator[None]:
    """Put ``source_name``, such as a file's URI, before the message of a ``UserError``."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{source_name}: {error}") from None


def require(condition: object, message: str) -> None:
    """Check a setting. The settings loader puts the key's section in front of the message."""
    if not condition:
        raise ValueError(message)


def suggest_name(name: str, known_names: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or nothing if none is near."""
    nearest = get_close_matches(name, list(known_names), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def truncate_lines(lines: list[str], limit: int = 10) -> str:
    """Join the first ``limit`` lines, followed by the count of omitted lines."""
    shown_lines = lines[:limit]
    if len(lines) > limit:
        shown_lines.append(f"... and {len(lines) - limit} more")
    return "\n".join(shown_lines)
