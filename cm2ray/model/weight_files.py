"""Safetensors files that are named after their content and verified on every read."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from pydantic import BaseModel, ConfigDict, Field

from cm2ray import storage
from cm2ray.errors import CorruptFileError


class FrozenRecord(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", serialize_by_alias=True)


class WeightFile(FrozenRecord):
    name: str = Field(pattern=r"^[\w-]+\.safetensors$")
    size: int
    sha256: str


def write_file(directory: str, kind: str, content: bytes) -> WeightFile:
    sha256 = hashlib.sha256(content).hexdigest()
    file = WeightFile(name=f"{kind}-{sha256[:16]}.safetensors", size=len(content), sha256=sha256)
    storage.write_bytes(f"{directory}/{file.name}", content)
    return file


@contextmanager
def open_verified(directory: str, file: WeightFile) -> Iterator[str]:
    """A local path to ``file``. Raises ``CorruptFileError`` unless its SHA-256 matches."""
    uri = f"{directory}/{file.name}"
    with ExitStack() as stack:
        try:
            path = stack.enter_context(storage.open_for_reading(uri))
            with open(path, "rb") as content:
                sha256 = hashlib.file_digest(content, "sha256").hexdigest()
        except FileNotFoundError:
            raise CorruptFileError(uri) from None
        if sha256 != file.sha256:
            raise CorruptFileError(uri)
        yield path


def verify_file(directory: str, file: WeightFile) -> None:
    with open_verified(directory, file):
        return


def _is_intact(directory: str, file: WeightFile) -> bool:
    try:
        verify_file(directory, file)
    except CorruptFileError:
        return False
    return True


def copy_weights(files: Iterable[WeightFile], source: str, target: str) -> None:
    """Copy those of ``files`` that are missing or corrupt in the directory ``target``."""
    for file in files:
        if not _is_intact(target, file):
            with open_verified(source, file) as path:
                storage.copy(path, f"{target}/{file.name}")
