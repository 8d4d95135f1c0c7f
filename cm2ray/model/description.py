"""What ``cm2ray info`` says of a model."""

from dataclasses import asdict
from typing import Any

from cm2ray.model.cm2net.metadata import CM2NetMetadata
from cm2ray.model.metadata import ModelMetadata
from cm2ray.signals.series_signal import ResampledSignal
from cm2ray.signals.signal import Signal
from cm2ray.signals.video_signal import VideoSignal


def describe_model(metadata: ModelMetadata) -> dict[str, Any]:
    sensors = {name: _describe_signal(signal) for name, signal in metadata.signals.items()}
    sensors |= {name: {"kind": side.extractor.kind} for name, side in metadata.sides.items()}
    if isinstance(metadata, CM2NetMetadata):
        for sensor in metadata.sensors:
            sensors[sensor.name] |= {
                "encoder": sensor.encoder.architecture.type,
                "has_statistics": sensor.statistics is not None,
                "unseen_classes": sensor.unseen_classes,
            }
    task = metadata.task
    return {
        "method": metadata.method,
        "format_version": metadata.format_version,
        "task": task.kind,
        "classes": task.output_names,
        "clip_seconds": metadata.clip_seconds,
        "sensors": sensors,
        "calibrated": list(metadata.temperatures),
        "lineage": list(map(_describe_run, metadata.lineage)),
        "metrics": metadata.metrics,
    }


def _describe_signal(signal: Signal) -> dict[str, Any]:
    if isinstance(signal, VideoSignal):
        return {"kind": "video", "bits": 16 if signal.value_range else 8} | asdict(signal.clip)
    assert isinstance(signal, ResampledSignal)
    if signal.kind == "audio":
        return {"kind": "audio"}
    channels = signal.fitted_profile.channels
    names = [f"{name} ({unit})" if unit else name for name, unit in channels]
    return {"kind": "series", "channels": names}


def _describe_run(entry: dict[str, Any]) -> dict[str, Any]:
    keys = "modalities", "updated", "added_classes", "base", "data", "versions"
    manifest = entry.get("settings", {}).get("manifest")
    return {key: entry[key] for key in keys if key in entry} | {"manifest": manifest}
