"""The titles and number formats of metrics."""

from collections.abc import Mapping
from typing import Any

_COUNT_SUFFIXES = ("clips", "unlabelled", "subjects", "excluded")
_TITLES = {
    "ap": "AP %",
    "map": "mAP %",
    "mse": "MSE",
    "clip_mse": "MSE by clip",
    "baseline_mse": "MSE of the training mean",
    "f1": "event F1",
    "false_positives_per_hour": "false events/h",
}


def select_headline_metrics(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Where an entry has events, their figures stand in for those of its windows."""
    return dict(entry.get("events", entry))


def select_released_metrics(metrics: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """What a model keeps of ``metrics.json``: the held-out splits, without subjects' names."""
    return {
        split: {
            subset: {key: value for key, value in entry.items() if "_by_" not in key}
            for subset, entry in entries.items()
        }
        for split, entries in metrics.items()
        if split != "train"
    }


def is_count(key: str) -> bool:
    return key.endswith(_COUNT_SUFFIXES)


def round_metric(key: str, value: float) -> float:
    return float(f"{value:.5g}") if key.endswith("mse") else round(float(value), 2)


def format_metric_title(key: str) -> str:
    if key in _TITLES:
        return _TITLES[key]
    title = key.replace("_", " ").replace("top", "top-").replace("mean1", "mean-1")
    return title if is_count(key) else f"{title} %"


def format_metric(key: str, value: float) -> str:
    if is_count(key):
        return format(value)
    if key.endswith("mse"):
        return f"{value:.3g}"
    return f"{value:.1f}"


def format_setting(value: object) -> str:
    """Format the value of a searched setting."""
    return f"{value:.3g}" if isinstance(value, float) else str(value)
