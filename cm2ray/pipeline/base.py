"""``base=``: a finished model that a run builds on. Its directory is only ever read."""

import os
from dataclasses import dataclass
from functools import cached_property

from cm2ray import storage
from cm2ray.config import COMMANDS, Settings
from cm2ray.data.manifest_splitting import SplitOptions
from cm2ray.data.provenance import TrainingHistory
from cm2ray.errors import UserError
from cm2ray.model.metadata import ModelMetadata
from cm2ray.model.serialization import read_history, read_metadata
from cm2ray.pipeline.workspace import Workspace


@dataclass(frozen=True)
class Base:
    uri: str
    metadata: ModelMetadata

    @property
    def fingerprint(self) -> str:
        return storage.compute_digest(self.metadata.model_dump(mode="json"))

    @cached_property
    def history(self) -> TrainingHistory:
        return read_history(self.uri, self.metadata)

    def get_metadata[M: ModelMetadata](self, metadata_type: type[M]) -> M:
        """``metadata`` as the method's own type. ``open_base`` has checked the method."""
        assert isinstance(self.metadata, metadata_type)
        return self.metadata


def build_split_options(workspace: Workspace, base: Base | None) -> SplitOptions:
    history = base.history if base else TrainingHistory()
    return SplitOptions(history=history, file_index=workspace.file_index)


def open_base(settings: Settings, workspace: Workspace) -> Base | None:
    if not settings.base:
        return None
    uri = storage.resolve_uri(settings.base)
    if _is_inside(uri, workspace.output):
        raise UserError(
            f"base: {uri} lies inside output, where this run would replace it. Name another output"
        )
    for key, directory in (("output", workspace.output), ("cache", workspace.cache)):
        if _is_inside(directory, uri):
            raise UserError(f"{key}: {directory} lies inside base, which is never changed")
    try:
        metadata = read_metadata(uri)
    except UserError as error:
        raise UserError(f"base: {error}") from None
    if metadata.method != settings.method:
        raise UserError(f"base: {uri} is a model of `cm2ray {COMMANDS[metadata.method]}`")
    return Base(uri, metadata)


def _resolve_links(uri: str) -> str:
    return uri if storage.is_remote(uri) else os.path.realpath(uri)


def _is_inside(uri: str, directory: str) -> bool:
    prefix = f"{_resolve_links(directory).rstrip('/')}/"
    return f"{_resolve_links(uri)}/".startswith(prefix)
