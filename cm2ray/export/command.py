"""``cm2ray export``: ONNX files that ONNX Runtime has checked, and a JSON file on their use."""

import hashlib
import tempfile
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from cm2ray import storage
from cm2ray.data.manifest import Manifest
from cm2ray.errors import UserError
from cm2ray.export import quantization
from cm2ray.export.agreement import (
    MIN_AGREEMENT,
    MIN_CLIP_COUNT,
    Agreement,
    measure_agreement,
    read_comparison_clips,
)
from cm2ray.export.directory import list_earlier_files, publish_export
from cm2ray.export.graphs import SensorExporter
from cm2ray.export.weight_sharing import share_weights
from cm2ray.model.cm2net.metadata import CM2NetMetadata
from cm2ray.model.export_index import EXPORT_FILE, EXPORT_VERSION, GraphFile, SensorGraphs
from cm2ray.model.metadata import ModelMetadata
from cm2ray.model.model import Model
from cm2ray.model.serialization import read_metadata
from cm2ray.model.weight_files import copy_weights

TOLERANCE = 1e-3

Log = Callable[[str], None]


def export_model(
    model_path: str, out: str, int8_manifest: str | None = None, log: Log = print
) -> None:
    """Nothing is written to ``out`` until every graph has passed its check."""
    source, target = storage.resolve_uri(model_path), storage.resolve_uri(out)
    earlier_files = list_earlier_files(target)
    metadata = read_metadata(source)
    manifest = read_comparison_clips(metadata, int8_manifest) if int8_manifest else None
    with tempfile.TemporaryDirectory(prefix="cm2ray-") as directory:
        export = _StagedExport(source, Path(directory), log)
        export.write_graphs()
        if manifest:
            export.quantize_graphs(manifest)
        export.share_backbones()
        export.check_graphs()
        export.write_index(Path(directory))
        if archive := publish_export(directory, target, earlier_files):
            log(f"The earlier export is kept in {archive}")
    for name, side in metadata.sides.items():
        if side.extractor.weights:
            log(f"The side {name} has a network that needs PyTorch, so cm2ray-edge cannot use it.")
    log(f"Wrote {out}")


class _StagedExport:
    def __init__(self, source: str, directory: Path, log: Log) -> None:
        self._source = source
        self._directory = directory
        self._log = log
        model = Model(source, device="cpu")
        self._metadata = model.metadata
        rng = np.random.default_rng(0)
        self._exporters = {name: SensorExporter(model, name, rng) for name in model.signals}
        self._int8_sensors: set[str] = set()
        self._shared_files: dict[str, str] = {}

    def write_graphs(self) -> None:
        for sensor, exporter in self._exporters.items():
            self._log(f"Exporting {sensor}")
            exporter.write_graphs(str(self._directory))
        extractors = (side.extractor for side in self._metadata.sides.values())
        files = [*self._metadata.training_records, *(spec.weights for spec in extractors)]
        copy_weights(filter(None, files), self._source, str(self._directory))

    def quantize_graphs(self, manifest: Manifest) -> None:
        """Replace the graphs of each sensor whose predictions hold."""
        self.write_index(self._directory)
        with tempfile.TemporaryDirectory(prefix="cm2ray-") as int8_directory:
            for exporter in self._exporters.values():
                for name in exporter.file_names:
                    quantization.quantize_graph(self._directory / name, Path(int8_directory, name))
            self.write_index(Path(int8_directory))
            for sensor, exporter in self._exporters.items():
                agreement = measure_agreement(
                    str(self._directory), int8_directory, sensor, manifest
                )
                self._log(f"{sensor}: {_describe_agreement(agreement)}")
                if not agreement.is_sufficient:
                    continue
                self._int8_sensors.add(sensor)
                for name in exporter.file_names:
                    Path(int8_directory, name).move(self._directory / name)
                    (self._directory / f"{name}.data").unlink(missing_ok=True)

    def share_backbones(self) -> None:
        for sensors in _group_by_backbone(self._metadata):
            names = [name for sensor in sensors for name in self._exporters[sensor].file_names]
            if len(names) > 1:
                data_name = names[0].replace(".onnx", "@shared.onnx.data")
                paths = [self._directory / name for name in names]
                share_weights(paths, self._directory / data_name)
                self._shared_files |= dict.fromkeys(sensors, data_name)

    def check_graphs(self) -> None:
        for sensor, exporter in self._exporters.items():
            if sensor in self._int8_sensors:
                continue
            difference = exporter.measure_difference(str(self._directory))
            if not difference <= TOLERANCE:
                raise UserError(
                    f"{sensor}: ONNX Runtime's scores differ from PyTorch's by {difference:.2g}, "
                    f"which is over {TOLERANCE}. Nothing was written"
                )
            self._log(f"{sensor}: ONNX Runtime is within {difference:.1g} of PyTorch")

    def write_index(self, directory: Path) -> None:
        metadata = self._metadata
        task = metadata.task
        paths = sorted(path for path in directory.iterdir() if path.name != EXPORT_FILE)
        graph_paths = [path for path in paths if path.suffix != ".safetensors"]
        index = {
            "export_version": EXPORT_VERSION,
            "method": metadata.method,
            "labels": task.output_names,
            "task": asdict(task),
            "default_temperature": metadata.default_temperature,
            "sensors": {name: self._describe_sensor(name, directory) for name in self._exporters},
            "clip_seconds": metadata.clip_seconds,
            "temperatures": metadata.temperatures,
            "windows": asdict(metadata.windows),
            "files": [path.name for path in paths],
            "graph_files": [_describe_file(path).model_dump() for path in graph_paths],
            "model": metadata.model_dump(mode="json"),
        }
        storage.write_json(str(directory / EXPORT_FILE), index)

    def _describe_sensor(self, sensor: str, directory: Path) -> dict[str, Any]:
        exporter = self._exporters[sensor]
        file_name, *frame_names = exporter.file_names
        # The exporter itself moves the weights of a graph of over 2 GB to such a file.
        data_names = [self._shared_files.get(sensor, f"{file_name}.data")]
        graphs = SensorGraphs(
            file=file_name,
            frame_files=frame_names,
            data_files=[name for name in data_names if (directory / name).exists()],
            precision="int8" if sensor in self._int8_sensors else "float32",
        )
        return graphs.model_dump() | exporter.describe_interface()


def _group_by_backbone(metadata: ModelMetadata) -> list[list[str]]:
    if not isinstance(metadata, CM2NetMetadata):
        return [list(metadata.signals)]
    groups: dict[str, list[str]] = {}
    for sensor in metadata.sensors:
        groups.setdefault(sensor.trunk.name, []).append(sensor.name)
    return list(groups.values())


def _describe_file(path: Path) -> GraphFile:
    with path.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    return GraphFile(name=path.name, size=path.stat().st_size, sha256=sha256)


def _describe_agreement(agreement: Agreement) -> str:
    counts = (
        f"int8 predicts as float32 on {agreement.agreeing_count} of {agreement.clip_count} clips"
    )
    if agreement.is_sufficient:
        return f"{counts}, so it is kept"
    return (
        f"{counts}. It needs {MIN_AGREEMENT:.0%} of at least "
        f"{MIN_CLIP_COUNT} clips, so float32 is kept"
    )
