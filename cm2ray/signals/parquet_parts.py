"""The parts of a Parquet table that is saved as a directory."""

import re

from cm2ray import storage

_SUFFIXES = (".parquet", ".parq", ".pq")


def list_parts(directory: str) -> dict[str, int]:
    """The size of each part by relative name, with ``part.2`` before ``part.10``."""
    sizes = {name: file.size for name, file in storage.list_files(directory) if is_part(name)}
    return {name: sizes[name] for name in sorted(sizes, key=_pad_numbers)}


def is_part(name: str) -> bool:
    """Parts lie in the directory itself or in ``column=value`` partitions."""
    *directories, file_name = name.split("/")
    if file_name.startswith((".", "_")) or not file_name.lower().endswith(_SUFFIXES):
        return False
    return all("=" in directory for directory in directories)


def _pad_numbers(name: str) -> str:
    return re.sub(r"\d+", lambda match: match[0].zfill(20), name)
