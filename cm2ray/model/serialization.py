"""The model directory: ``model.json`` and the safetensors files that it lists.

Weight files are named after their content, and ``model.json`` is written last. So a directory
always holds one complete model, even while a newer one is being copied over it.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from cm2ray import storage
from cm2ray.data.provenance import TrainingHistory
from cm2ray.errors import UserError
from cm2ray.model.cm2net.metadata import CM2NetMetadata
from cm2ray.model.cm3t.metadata import CM3TMetadata
from cm2ray.model.export_index import EXPORT_FILE, EXPORT_VERSION, ExportIndex
from cm2ray.model.metadata import FORMAT_VERSION, ModelMetadata
from cm2ray.model.weight_files import copy_weights, open_verified

INDEX_FILE = "model.json"
_METADATA_TYPES: dict[str, type[ModelMetadata]] = {"cm2net": CM2NetMetadata, "cm3t": CM3TMetadata}


def parse_metadata(content: dict[str, Any]) -> ModelMetadata:
    return _METADATA_TYPES[content["method"]].model_validate(content)


def is_export(directory: str) -> bool:
    has_model = storage.exists(f"{directory}/{INDEX_FILE}")
    return not has_model and storage.exists(f"{directory}/{EXPORT_FILE}")


def read_inference_metadata(directory: str) -> ModelMetadata:
    """The metadata of a model directory or of an export."""
    if not is_export(directory):
        return read_metadata(directory)
    with _report_corruption(f"{directory}/{EXPORT_FILE}"):
        return _parse_supported_metadata(read_export_index(directory).model, directory)


def read_export_index(directory: str) -> ExportIndex:
    uri = f"{directory}/{EXPORT_FILE}"
    with _report_corruption(uri):
        content = storage.read_json(uri)
        if content["export_version"] > EXPORT_VERSION:
            raise UserError(f"{uri} is from a later release. Upgrade cm2ray")
        if "model" not in content:
            raise UserError(
                f"{directory} is an incomplete export, or one from before version 0.5. "
                "Run `cm2ray export` again"
            )
        return ExportIndex.model_validate(content)


def read_metadata(directory: str) -> ModelMetadata:
    """Read ``model.json``, and check that each file that it lists has the right size."""
    uri = f"{directory}/{INDEX_FILE}"
    if not storage.exists(uri):
        if is_export(directory):
            raise UserError(f"{directory} is an export. Give the model that it was exported from")
        message = f"{directory} is not a model directory: it has no {INDEX_FILE}."
        if storage.exists(f"{directory}/model/{INDEX_FILE}"):
            message += f" Did you mean {directory}/model?"
        raise UserError(message)
    with _report_corruption(uri):
        metadata = _parse_supported_metadata(storage.read_json(uri), uri)
    for file in metadata.files:
        file_metadata = storage.get_metadata(f"{directory}/{file.name}")
        if file_metadata is None or file_metadata.size != file.size:
            raise UserError(
                f"{directory}/{file.name} is missing or incomplete. Copy the model directory again"
            )
    return metadata


def _parse_supported_metadata(content: dict[str, Any], uri: str) -> ModelMetadata:
    if content["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{uri} has format version {content['format_version']}, and this release reads up "
            f"to {FORMAT_VERSION}. Upgrade cm2ray"
        )
    return parse_metadata(content)


@contextmanager
def _report_corruption(uri: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        first_error = error.errors()[0]
        key = ".".join(map(str, first_error["loc"]))
        raise UserError(f"{uri} is corrupt: {key}: {first_error['msg']}") from None
    except json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError:
        raise UserError(f"{uri} is corrupt") from None


def read_history(directory: str, metadata: ModelMetadata) -> TrainingHistory:
    records = []
    for file in metadata.training_records:
        with open_verified(directory, file) as path:
            records.append(Path(path).read_bytes())
    return TrainingHistory(records)


def encode_metadata(metadata: ModelMetadata) -> bytes:
    return storage.encode_json(metadata.model_dump(mode="json"))


def write_model(metadata: ModelMetadata, weights_directory: str, directory: str) -> None:
    """Make ``directory`` hold this model. Only an earlier model's files are removed from it."""
    try:
        earlier_files = read_metadata(directory).files
    except UserError:
        earlier_files = set()
    storage.remove_temporary_files(directory)
    copy_weights(metadata.files, weights_directory, directory)
    storage.write_bytes(f"{directory}/{INDEX_FILE}", encode_metadata(metadata))
    for file in earlier_files - metadata.files:
        storage.remove(f"{directory}/{file.name}")
