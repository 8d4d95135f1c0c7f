"""Replacing the export in a directory, without losing an earlier one or another program's files."""

from datetime import UTC, datetime

from cm2ray import storage
from cm2ray.errors import UserError
from cm2ray.model.export_index import EXPORT_FILE, EXPORT_VERSION
from cm2ray.model.serialization import INDEX_FILE
from cm2ray.signals.recordings import is_hidden


def list_earlier_files(directory: str) -> set[str]:
    """The files of an earlier export, which may be replaced. Any other graph is an error."""
    if storage.exists(directory):
        raise UserError(f"--out: {directory} is a file; name a directory")
    names = {name for name, _ in storage.list_files(directory, recursive=False)}
    if INDEX_FILE in names:
        raise UserError(f"--out: {directory} holds a model. Name another directory")
    graphs = {n for n in names if n.endswith((".onnx", ".onnx.data")) and not is_hidden(n)}
    earlier_files = set()
    if EXPORT_FILE in names:
        try:
            index = storage.read_json(f"{directory}/{EXPORT_FILE}")
            earlier_files = names.intersection(index["export_version"] and index["files"])
        except ValueError, KeyError, TypeError:
            raise UserError(f"--out: {directory}/{EXPORT_FILE} is not from an export") from None
    if other_graphs := graphs - earlier_files:
        raise UserError(
            f"--out: {directory}/{min(other_graphs)} is not from an export. Name another directory"
        )
    return earlier_files


def publish_export(source: str, target: str, earlier_files: set[str]) -> str | None:
    """Copy the export in ``source``. Returns where a different earlier export was moved."""
    index = storage.read_bytes(f"{source}/{EXPORT_FILE}")
    files = storage.read_json(f"{source}/{EXPORT_FILE}")["files"]
    archive = None
    # The index has each file's checksum.
    if earlier_files and storage.read_bytes(f"{target}/{EXPORT_FILE}") != index:
        archive = f"{target}/_previous/{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}"
        for file in (*earlier_files, EXPORT_FILE):
            storage.copy(f"{target}/{file}", f"{archive}/{file}")
    # The index goes last. Until then it only marks the directory, and lists our files in it.
    marker = {"export_version": EXPORT_VERSION, "files": sorted({*earlier_files, *files})}
    storage.write_json(f"{target}/{EXPORT_FILE}", marker)
    for file in files:
        storage.copy(f"{source}/{file}", f"{target}/{file}")
    for file in earlier_files.difference(files):
        storage.remove(f"{target}/{file}")
    storage.write_bytes(f"{target}/{EXPORT_FILE}", index)
    return archive
