"""An unpacked data set: its files by name, and its tables as records."""

import posixpath
from collections.abc import Iterable, Iterator, Sequence

from cm2ray import storage
from cm2ray.errors import UserError, truncate_lines
from cm2ray.signals.recordings import is_hidden
from cm2ray.signals.table import read_table


class Download:
    """Finds files at any depth, in any letter case. Of two with one name, the shallower wins."""

    def __init__(self, root: str) -> None:
        self.root = storage.resolve_uri(root)
        self._uris: dict[str, str] = {}
        names = (name for name, _ in storage.list_files(self.root) if not is_hidden(name))
        for name in sorted(names, key=lambda name: (len(name), name)):
            uri = f"{self.root}/{name}"
            *_, directory, file = uri.casefold().split("/")
            self._uris.setdefault(file, uri)
            self._uris.setdefault(f"{directory}/{file}", uri)

    def find_file(self, name: str) -> str | None:
        """``name`` is a file name or ``directory/name``."""
        return self._uris.get(name.casefold())

    def resolve_video(self, name: str, default_path: str) -> str:
        """The URI of the video, or its expected URI if it has not been downloaded."""
        return self.find_file(name) or posixpath.join(self.root, default_path)

    def describe_missing_videos(self, uris: Iterable[str]) -> list[str]:
        """A note on the ``uris`` that have not been downloaded, if any."""
        expected_uris = set(uris)
        missing_uris = sorted(expected_uris.difference(self._uris.values()))
        if not missing_uris:
            return []
        return [
            f"{len(missing_uris)} of {len(expected_uris)} videos are missing. Put them at these "
            f"paths, or import again after downloading them:\n{truncate_lines(missing_uris, 2)}"
        ]


def read_records(uri: str, columns: Sequence[str]) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each row's location, for error messages, and its record. ``columns`` are required."""
    table = read_table(uri, columns)
    if missing_columns := [name for name in columns if name not in table.columns]:
        raise UserError(f"{uri} lacks the column {missing_columns[0]}")
    for row, cells in table.rows:
        location = f"{uri}: row {row}"
        record = dict(zip(table.columns, cells, strict=False))
        if len(cells) > len(table.columns) or not all(record[name] for name in columns):
            raise UserError(f"{location}: its cells do not match the header")
        yield location, record
