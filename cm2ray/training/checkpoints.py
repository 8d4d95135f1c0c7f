"""A stage's checkpoints: single safetensors files that load on any number of workers."""

import errno
import json
import logging
import math
import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from itertools import chain
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from cm2ray import storage
from cm2ray.errors import UserError
from cm2ray.training.engine import Engine

_NUM_KEPT = 2
_TRAIN_STATE_KEY = "standing"
_log = logging.getLogger(__name__)


@dataclass
class TrainState:
    """A stage's progress. ``history`` has the metrics of each finished epoch.

    ``loss_sum`` is over the steps of the current epoch.
    """

    step: int = 0
    history: list[dict[str, float]] = field(default_factory=list)
    loss_sum: float = 0.0

    @property
    def best_epoch(self) -> int:
        """By validation score, then validation loss; the last epoch if there is no validation."""

        def get_sort_key(epoch: int) -> tuple[float, float, int]:
            metrics = self.history[epoch]
            return metrics.get("val_score", 0), -metrics.get("val_loss", 0), epoch

        return max(range(len(self.history)), key=get_sort_key)

    @property
    def objective_value(self) -> float:
        """The best epoch's validation as one number, in which the loss only breaks ties."""
        best = self.history[self.best_epoch]
        return best.get("val_score", 0) - 1e-3 * best.get("val_loss", 0)

    def should_stop_early(self, patience: int | None) -> bool:
        """Whether validation has not improved for ``patience`` epochs."""
        if not patience or not self.history:
            return False
        epochs_since_best = len(self.history) - 1 - self.best_epoch
        return epochs_since_best >= patience


class _ChecksumError(Exception):
    """A checkpoint's content differs from what was written."""


class Checkpoint(NamedTuple):
    train_state: TrainState
    weights: dict[str, Tensor]
    optimizer_state: dict[str, Tensor]


class Checkpoints:
    """Keeps the newest two checkpoints, and the best epoch's checkpoint according to each.

    A checkpoint is due at the end of each epoch, and every ``interval_seconds`` within an epoch.
    """

    def __init__(self, directory: str, interval_seconds: float = math.inf) -> None:
        self._directory = directory
        self.interval_seconds = interval_seconds
        self._best_steps: list[int] = []

    def save(self, engine: Engine, train_state: TrainState) -> None:
        """All workers must call this together. Rank 0 writes the file."""
        tensors = _collect_tensors(engine)
        if engine.rank != 0:
            return
        metadata = {_TRAIN_STATE_KEY: json.dumps(asdict(train_state))}
        metadata["checksum"] = _compute_checksum(tensors, metadata[_TRAIN_STATE_KEY])
        with storage.open_for_writing(self._get_uri(train_state.step)) as path:
            try:
                save_file(tensors, path, metadata)
            except SafetensorError as error:
                match = re.search(r"os error (\d+)", str(error))
                error_code = int(match[1]) if match else errno.EIO
                raise OSError(error_code, os.strerror(error_code), self._directory) from None
        self._best_steps = [*self._best_steps, _get_best_step(train_state)][-_NUM_KEPT:]
        for step in self._list_steps()[_NUM_KEPT:]:
            if step not in self._best_steps:
                storage.remove(self._get_uri(step))

    def load_latest(self) -> Checkpoint | None:
        for step in self._list_steps():
            try:
                checkpoint = self._read_checkpoint(step)
            except (SafetensorError, _ChecksumError) as error:
                _log.warning("Skipping the corrupt checkpoint %s: %s", self._get_uri(step), error)
            else:
                self._best_steps = [_get_best_step(checkpoint.train_state)]
                return checkpoint
        return None

    def load_best_weights(self, train_state: TrainState) -> dict[str, Tensor]:
        try:
            return self._read_checkpoint(_get_best_step(train_state)).weights
        except SafetensorError, _ChecksumError, FileNotFoundError:
            raise UserError(
                f"The best epoch's checkpoint is corrupt or missing. Delete {self._directory} to "
                "train this stage again"
            ) from None

    def _get_uri(self, step: int) -> str:
        return f"{self._directory}/{step:09d}.safetensors"

    def _list_steps(self) -> list[int]:
        names = (
            name.removesuffix(".safetensors") for name, _ in storage.list_files(self._directory)
        )
        return sorted((int(name) for name in names if name.isdigit()), reverse=True)

    def _read_checkpoint(self, step: int) -> Checkpoint:
        with storage.open_for_reading(self._get_uri(step)) as path, safe_open(path, "pt") as file:
            keys = file.keys()
            metadata = file.metadata() or {}
            tensors = {key: file.get_tensor(key) for key in keys}
        checksum = _compute_checksum(tensors, metadata.get(_TRAIN_STATE_KEY, ""))
        # Checkpoints of version 0.1 have no checksum.
        if metadata.keys() != {_TRAIN_STATE_KEY} and metadata.get("checksum") != checksum:
            raise _ChecksumError("its checksum does not match")
        sections: dict[str, dict[str, Tensor]] = {"weights": {}, "optimizer": {}}
        for key, tensor in tensors.items():
            section, _, name = key.partition(":")
            sections[section][name] = tensor
        train_state = TrainState(**json.loads(metadata[_TRAIN_STATE_KEY]))
        return Checkpoint(train_state, sections["weights"], sections["optimizer"])


def _collect_tensors(engine: Engine) -> dict[str, Tensor]:
    """CPU copies on rank 0. Other ranks only join the collective operations, and get nothing."""
    sections = {
        "weights": chain(engine.gather_weights(), engine.get_running_statistics()),
        "optimizer": engine.gather_optimizer_state(),
    }
    tensors = {}
    for section, named_tensors in sections.items():
        for name, tensor in named_tensors:
            if engine.rank == 0:
                tensors[f"{section}:{name}"] = tensor.to("cpu", copy=True)
    return tensors


def _compute_checksum(tensors: Mapping[str, Tensor], train_state_json: str) -> str:
    """The CRC-32 of a checkpoint's content, which safetensors does not verify."""
    checksum = zlib.crc32(train_state_json.encode())
    for key in sorted(tensors):
        checksum = zlib.crc32(key.encode(), checksum)
        checksum = zlib.crc32(tensors[key].flatten().view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def _get_best_step(train_state: TrainState) -> int:
    if not train_state.history:
        return 0
    return int(train_state.history[train_state.best_epoch]["step"])
