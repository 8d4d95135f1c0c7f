"""Add a new sensor to an action recognizer by distilling from its existing sensors."""

from importlib import import_module
from typing import TYPE_CHECKING

from cm2ray.errors import UserError
from cm2ray.telemetry import disable_telemetry

if TYPE_CHECKING:
    from cm2ray.inference.prediction import Prediction
    from cm2ray.inference.recognizer import Recognizer
    from cm2ray.pipeline.resuming import resume
    from cm2ray.pipeline.run import adapt, continual
    from cm2ray.pipeline.search.search import search
    from cm2ray.pipeline.update.run import update

__all__ = [
    "Prediction",
    "Recognizer",
    "UserError",
    "adapt",
    "continual",
    "resume",
    "search",
    "update",
]

disable_telemetry()

# Loaded on first use, so that predicting never imports Ray and `--help` never imports torch.
_MODULE_BY_EXPORT = {
    "Prediction": "cm2ray.inference.prediction",
    "Recognizer": "cm2ray.inference.recognizer",
    "adapt": "cm2ray.pipeline.run",
    "continual": "cm2ray.pipeline.run",
    "resume": "cm2ray.pipeline.resuming",
    "search": "cm2ray.pipeline.search.search",
    "update": "cm2ray.pipeline.update.run",
}


def __getattr__(name: str) -> object:
    if name not in _MODULE_BY_EXPORT:
        raise AttributeError(f"module 'cm2ray' has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_EXPORT[name]), name)
