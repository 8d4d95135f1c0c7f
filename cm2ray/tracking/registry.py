"""The trackers by name. Each library is optional, and is imported only on request."""

from importlib import import_module
from typing import NamedTuple

from cm2ray.errors import UserError
from cm2ray.tracking.interface import Tracker


class _Entry(NamedTuple):
    module: str
    class_name: str
    package: str


_TRACKERS = {
    "mlflow": _Entry("cm2ray.tracking.mlflow_tracker", "MlflowTracker", "mlflow-skinny"),
    "wandb": _Entry("cm2ray.tracking.wandb_tracker", "WandbTracker", "wandb"),
}


def create_tracker(name: str) -> Tracker:
    """This makes no request to the tracker."""
    entry = _TRACKERS[name]
    try:
        module = import_module(entry.module)
    except ImportError as error:
        raise UserError(
            f"trackers: {name} cannot be imported ({error}). Run `pip install {entry.package}`"
        ) from None
    return getattr(module, entry.class_name)()
