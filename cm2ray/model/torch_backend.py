"""Running a model directory with PyTorch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from cm2ray.model.branch import BranchBuilder, TorchBranch
from cm2ray.model.cm2net.branch import SensorBranchBuilder
from cm2ray.model.cm3t.branch import AdaptedBranchBuilder
from cm2ray.model.forking import register_fork_handler
from cm2ray.model.metadata import ModelMetadata
from cm2ray.model.weights import WeightStore
from cm2ray.signals.signal import AnyStoredClip, Signal

_BRANCH_BUILDERS: dict[str, Callable[[Any, str], BranchBuilder]] = {
    "cm2net": SensorBranchBuilder.from_metadata,
    "cm3t": AdaptedBranchBuilder.from_metadata,
}


class TorchBackend:
    """A ``Backend``, on a GPU if there is one and ``device`` names no other."""

    def __init__(self, directory: str, metadata: ModelMetadata, device: str | None) -> None:
        register_fork_handler()
        self.device = str(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self._metadata = metadata
        self._weights = WeightStore(directory)

    def load_branch(self, sensor: str) -> TorchBranch:
        builder = _BRANCH_BUILDERS[self._metadata.method](self._metadata, sensor)
        return builder.build_branch(self._weights, self.device)

    def preprocess_clip(self, signal: Signal, clip: AnyStoredClip) -> np.ndarray:
        return signal.preprocess_clip(clip)
