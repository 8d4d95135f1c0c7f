"""An importer's result, and saving it as a manifest."""

import io
import posixpath
import shlex
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.parquet as pq

from cm2ray import storage
from cm2ray.errors import UserError
from cm2ray.signals.csv_format import format_csv


@dataclass
class ManifestBuilder:
    """``rows`` may leave out any of ``columns``. The ``modalities`` columns hold absolute URIs.

    ``next_command`` is suggested to the user, followed by the manifest's path.
    """

    columns: list[str]
    modalities: list[str]
    rows: list[dict[str, str]]
    notes: list[str] = field(default_factory=list)
    next_command: str = "cm2ray check "

    def save(self, path: str, force: bool = False) -> str:
        """Write CSV, or Parquet if ``path`` ends in .parquet. Returns a message for the user."""
        uri = storage.resolve_uri(path)
        try:
            content = self._encode(uri)
        except UnicodeEncodeError as error:
            context = error.object[max(error.start - 30, 0) : error.end + 30]
            raise UserError(
                f"A file's name is not UTF-8; rename it. It is near {context!a}"
            ) from None
        if not force and storage.exists(uri) and storage.read_bytes(uri) != content:
            raise UserError(f"--out: {uri} exists and differs. Name another file, or add --force")
        storage.write_bytes(uri, content)
        counts = ", ".join(
            f"{sum(modality in row for row in self.rows)} with {modality}"
            for modality in self.modalities
        )
        message = (
            f"Wrote {len(self.rows)} clips ({counts}). Next: {self.next_command}{shlex.quote(path)}"
        )
        return "\n".join([*self.notes, message])

    def _encode(self, uri: str) -> bytes:
        directory = storage.get_real_parent(uri)

        def format_cell(row: dict[str, str], column: str) -> str:
            value = row.get(column, "")
            return (
                _make_relative(value, directory) if value and column in self.modalities else value
            )

        cells = [[format_cell(row, column) for column in self.columns] for row in self.rows]
        if uri.lower().endswith(".parquet"):
            content = io.BytesIO()
            pq.write_table(pa.table(list(zip(*cells, strict=True)), names=self.columns), content)
            return content.getvalue()
        return format_csv([self.columns, *cells], "\n").encode()


def _make_relative(uri: str, directory: str) -> str:
    """Use a relative path within one bucket or top-level directory, so that the tree can move."""

    def get_root(location: str) -> list[str]:
        return location.split("/")[: 3 if storage.is_remote(location) else 2]

    return posixpath.relpath(uri, directory) if get_root(uri) == get_root(directory) else uri
